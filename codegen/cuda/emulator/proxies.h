// Loads, stores, ldmatrix and cp.async reach shared memory through the generic proxy; TMA and wgmma through the async proxy.
// No barrier orders an access of the first kind before one of the second: only a proxy fence between them does.
#pragma once

#include "counters.h"

namespace emulator {

static u8* async_view_of(const u8* pointer) { return call->async_view.data() + (pointer - call->shared()); }

// A proxy fence copies all of shared memory, so the fences of a warp's lanes are done as one.
static void settle_fence() {
  if (call->block.owes_fence) std::memcpy(call->async_view.data(), call->shared(), call->shared_bytes);
  call->block.owes_fence = false;
}

// Notes a generic access, which TMA may not overwrite until the warp has fenced.
static void note_generic(const u8* pointer) {
  if (!call->has_tensor_maps) return;
  const u32 number = (pointer - call->shared()) / 16, warp = 1u << call->thread->number / 32;
  Unfenced& chunk = call->block.unfenced[number];
  if (!(chunk.warps & warp)) call->warp().unfenced.push_back(number);
  chunk.warps |= warp, chunk.fences_before = call->block.fences;
}

static void fence_proxies() {
  Warp& warp = call->warp();
  for (const u32 number : warp.unfenced) call->block.unfenced[number].warps &= ~(1u << call->thread->number / 32);
  warp.unfenced.clear();
  call->thread->last_fence = ++call->block.fences;
  call->block.owes_fence = true;
  if (!warp.ready) settle_fence();
}

// The fence may be in the warp that made the access, or in the thread of its block that then issues the load.
static void require_fence_before_overwriting(const u8* pointer, u32 bytes, bool is_own_block) {
  const u32 start = pointer - call->shared();
  for (u32 at = start; at < start + bytes; at += 16) {
    const Unfenced& chunk = call->block.unfenced[at / 16];
    if (chunk.warps && !(is_own_block && call->thread->last_fence > chunk.fences_before))
      fail("a TMA load overwrites byte %u of shared memory, which warp %d used with no tir_fence_async after it", at,
           __builtin_ctz(chunk.warps));
  }
}

// What an instruction of the async proxy starts to read.
static Chunk fenced_chunk(const char* instruction, const u8* pointer) {
  settle_fence();
  if (std::memcmp(pointer, async_view_of(pointer), 16))
    fail("%s reads byte %td of shared memory, which a store or cp.async wrote with no tir_fence_async after it", instruction,
         pointer - call->shared());
  Chunk chunk = {pointer};
  std::memcpy(chunk.bytes, pointer, 16);
  return chunk;
}

static void require_unchanged(const char* instruction, const std::vector<Chunk>& chunks) {
  for (const Chunk& chunk : chunks)
    if (std::memcmp(chunk.place, chunk.bytes, 16))
      fail("byte %td of shared memory changed between the issue of %s and the wait for it", chunk.place - call->shared(),
           instruction);
}

}  // namespace emulator
