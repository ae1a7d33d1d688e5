// Shared memory and the asynchronous copies to and from it. A copy's destination is poison until a thread waits for the copy.
#pragma once

#include "threads.h"

namespace emulator {

constexpr u64 MBARRIER_MARK = 0x7ff9'7ff9'7ff9'7ff9;  // what an mbarrier's own bytes hold

// The card's buffers all start aligned, and one that ends at a guard page does not. So count from the buffer's start.
static size_t global_offset(const void* pointer) {
  size_t base = 0;
  for (const size_t start : call->bases)
    if (start <= (size_t)pointer && start > base) base = start;
  return (size_t)pointer - base;
}

static void check_global(const char* access, const void* pointer, u32 alignment) {
  if (const size_t offset = global_offset(pointer); offset % alignment)
    fail("misaligned %s: it is at byte %zu of a buffer in global memory, and needs a multiple of %u", access, offset, alignment);
}

static u8* shared_at(const char* access, u32 address, u32 bytes, u32 alignment) {
  const i64 offset = (i64)(i32)address - SHARED_START;
  if (offset < 0 || offset + bytes > call->shared_bytes)
    fail("%s is out of bounds: it has %u bytes at byte %lld of shared memory, which has %u", access, bytes, offset,
         call->shared_bytes);
  if (offset % alignment)
    fail("misaligned %s: it is at byte %lld of shared memory, and needs a multiple of %u", access, offset, alignment);
  return call->shared() + offset;
}

static bool is_shared(const void* pointer) { return (size_t)pointer - (size_t)call->arena.data() < call->arena.size(); }

static void poison(u8* pointer, u32 bytes) {
  std::memset(pointer, POISON, bytes);
  std::memset(async_view_of(pointer), POISON, bytes);
}

// The number of an address's 128-byte line is XORed into the number of its 16-byte chunk.
static u32 swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

// Calls `visit(shared, global, bytes)` for each 16 bytes of a box, of which the first `bytes` lie inside the tensor.
template <class Visit>
static void each_run(const BoxCopy& copy, Visit visit) {
  const Tensor& tensor = copy.tensor;
  const u32 row_bytes = tensor.box[0] * tensor.element_bytes;
  for (u32 done = 0; done < copy.bytes; done += 16) {
    i64 offset = (i64)copy.corner[0] * tensor.element_bytes + done % row_bytes;
    i64 inside = offset < 0 ? 0 : tir_min(tensor.extents[0] * tensor.element_bytes - offset, 16);
    for (u32 axis = 1, row = done / row_bytes; axis < tensor.rank; row /= tensor.box[axis++]) {
      const i64 index = (i64)copy.corner[axis] + row % tensor.box[axis];
      if (index < 0 || index >= tensor.extents[axis]) inside = 0;
      else offset += index * tensor.strides[axis];
    }
    u8* shared = shared_at("a TMA copy", swizzled(copy.shared + done, tensor.swizzle_bytes), 16, 16);
    visit(shared, inside > 0 ? (u8*)tensor.data + offset : nullptr, tir_max(inside, 0));
  }
}

static void land(const BoxCopy& copy) {
  each_run(copy, [](u8* shared, const u8* global, size_t bytes) {
    std::memset(shared, 0, 16);
    if (bytes) std::memcpy(shared, global, bytes);
    std::memcpy(async_view_of(shared), shared, 16);
  });
}

static BoxCopy box_copy(const char* instruction, u32 shared, const TensorMap* map, int rank, const int* corner) {
  BoxCopy copy = {shared};
  std::memcpy(&copy.tensor, map, sizeof(Tensor));
  const Tensor& tensor = copy.tensor;
  if (rank != tensor.rank) fail("a %s has %d coordinates, but its tensor map has rank %d", instruction, rank, tensor.rank);
  if ((i64)corner[0] * tensor.element_bytes % 16)
    fail("misaligned %s: its box starts at byte %lld of a row, and needs a multiple of 16", instruction,
         (i64)corner[0] * tensor.element_bytes);
  copy.bytes = tensor.element_bytes;
  for (int axis = 0; axis < rank; ++axis) copy.corner[axis] = corner[axis], copy.bytes *= tensor.box[axis];
  shared_at(instruction, shared, copy.bytes, 128);
  return copy;
}

static MBarrier& mbarrier_at(u32 address) {
  const u8* bytes = shared_at("an mbarrier", address, 8, 8);
  const auto found = call->block.mbarriers.find(address);
  if (found == call->block.mbarriers.end() || std::memcmp(bytes, &MBARRIER_MARK, 8))
    fail("the mbarrier at byte %u of shared memory is not initialised, or was overwritten", address - SHARED_START);
  return found->second;
}

static void notify(MBarrier& barrier) {
  if (barrier.missing) return;
  if (!barrier.bytes) barrier.parity ^= 1, barrier.missing = barrier.arrivals;
  for (const Thread* waiter : barrier.waiters) wake(*waiter);
  barrier.waiters.clear();
}

// Has the running thread act on the shared memory of a block of its cluster.
template <class Act>
static void in_block(size_t rank, const char* access, Act act) {
  if (rank >= call->cluster.size()) fail("%s is for block %zu of a cluster of %zu", access, rank, call->cluster.size());
  if (!call->block_of(rank).warps_alive) fail("%s is for block %zu of the cluster, which has ended", access, rank);
  const size_t own = call->rank;
  call->enter(rank), act(), call->enter(own);
}

}  // namespace emulator

unsigned char* tir_shared_memory() { return call->shared(); }

u32 tir_shared_address(const void* pointer) {
  if (!is_shared(pointer)) fail("a pointer that is not into shared memory has no shared address");
  return SHARED_START + ((const u8*)pointer - call->shared());
}

void tir_check_access(const void* pointer, int bytes) {
  if (is_shared(pointer)) note_generic(shared_at("access", tir_shared_address(pointer), bytes, bytes));
  else check_global("access", pointer, bytes);
}

void tir_watch(const void* pointer, u64 bytes) {
  if (call && call->thread && is_shared(pointer)) note_generic(shared_at("access", tir_shared_address(pointer), bytes, 1));
}

void tir_cp_async(u32 to, const void* from, int bytes) {
  if (bytes < 0 || bytes > 16) fail("cp.async reads 0 to 16 bytes, not %d", bytes);
  check_global("cp.async", from, 16);
  u8* pointer = shared_at("cp.async", to, 16, 16);
  poison(pointer, 16), note_generic(pointer);
  count_access(tir_Access::load, from, bytes), count_access(tir_Access::store, pointer, 16);
  call->thread->copies.push({pointer, from, bytes});
}

void tir_cp_commit() { ++call->thread->copies.groups; }

void tir_cp_wait_for(int pending) {
  Queue<Copy>& queue = call->thread->copies;
  const size_t count = queue.due(pending);
  for (size_t at = 0; at < count; ++at) {
    const Copy& copy = queue.operations[at].second;
    std::memset(copy.to, 0, 16);
    if (copy.bytes) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  queue.drop(count);
}

void tir_fence_async() {
  require_hopper("fence.proxy.async");
  fence_proxies();
}

void tir_mbarrier_init(u32 address, int arrivals) {
  require_hopper("an mbarrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier counts 1 to 2^20 - 1 arrivals, not %d", arrivals);
  std::memcpy(shared_at("mbarrier", address, 8, 8), &MBARRIER_MARK, 8);
  call->block.mbarriers[address] = {arrivals, arrivals};
}

void tir_mbarrier_expect(u32 address, int bytes) {
  MBarrier& barrier = mbarrier_at(address);
  if (bytes < 0 || barrier.bytes + bytes >= 1 << 20)
    fail("an mbarrier expects 0 to 2^20 - 1 bytes, not %lld", barrier.bytes + bytes);
  if (!barrier.missing)
    fail(
        "an arrival too many at the mbarrier at byte %u of shared memory: no thread has waited for its last copies",
        address - SHARED_START);
  barrier.bytes += bytes, --barrier.missing;
  notify(barrier);
}

void tir_mbarrier_arrive(u32 address) { tir_mbarrier_expect(address, 0); }

void tir_mbarrier_arrive_in(u32 rank, u32 address) {
  in_block(rank, "an arrival", [&] { tir_mbarrier_arrive(address); });
}

void tir_mbarrier_wait(u32 address, u32 parity) {
  if (parity > 1) fail("an mbarrier's parity is 0 or 1, not %u", parity);
  for (MBarrier& barrier = mbarrier_at(address); barrier.parity == parity;) {
    if (barrier.missing || barrier.copies.empty()) {
      barrier.waiters.push_back(call->thread);
      sleep_at("an mbarrier");
    } else {
      land(barrier.copies.front());
      barrier.bytes -= barrier.copies.front().bytes;
      barrier.copies.pop_front();
      notify(barrier);
    }
  }
}

void tir_tma_load_at(int blocks, u32 to, const TensorMap* map, u32 address, int rank, const int* corner) {
  const BoxCopy copy = box_copy("TMA load", to, map, rank, corner);
  count_box(tir_Access::load, copy.tensor, corner);
  const size_t own = call->rank;
  for (int at = 0; at < blocks; ++at)
    in_block(blocks > 1 ? at : own, "a multicast", [&] {
      u8* pointer = shared_at("TMA load", to, copy.bytes, 128);
      require_fence_before_overwriting(pointer, copy.bytes, call->rank == own);
      poison(pointer, copy.bytes);
      MBarrier& barrier = mbarrier_at(address);
      barrier.copies.push_back(copy);
      notify(barrier);
    });
}

void tir_tma_store_at(u32 from, const TensorMap* map, int rank, const int* corner) {
  BoxStore& store = call->thread->stores.emplace_back();
  store.copy = box_copy("TMA store", from, map, rank, corner);
  if (*std::min_element(corner, corner + rank) < 0) fail("a TMA store takes no negative coordinate");
  each_run(store.copy, [&](const u8* shared, u8*, size_t) { store.chunks.push_back(fenced_chunk("a TMA store", shared)); });
  count_box(tir_Access::store, store.copy.tensor, corner);
}

// What the stores have read reaches global memory only at the end of the launch.
void tir_tma_store_wait() {
  for (BoxStore& store : call->thread->stores) {
    require_unchanged("a TMA store", store.chunks);
    each_run(store.copy, [](const u8* shared, u8* global, size_t bytes) {
      if (!bytes) return;
      call->late_writes.push_back({global, bytes});
      std::memcpy(call->late_writes.back().values, shared, 16);
    });
  }
  call->thread->stores.clear();
}
