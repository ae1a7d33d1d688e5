// The emulator's core, which is compiled once and linked into each module. This file is its side of host.h.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "warpgroups.h"

namespace emulator {

constexpr int FAILED = -3;  // as in runner.py

static bool caller_asks;
static thread_local char last_failure[1024];

static bool is_within(const i64* shape, i64 x, i64 y, i64 z) {
  return std::min({shape[0], shape[1], shape[2]}) >= 1 && shape[0] <= x && shape[1] <= y && shape[2] <= z;
}

static void check_launch(const i64* grid, const i64* block, i64 shared_bytes) {
  const int most_threads = std::min(call->kernel->most_threads, 1024);
  if (!is_within(grid, 0x7fffffff, 65535, 65535))
    fail("a grid of %lld x %lld x %lld blocks is past CUDA's limit of 2147483647 x 65535 x 65535", grid[0], grid[1], grid[2]);
  else if (!is_within(block, 1024, 1024, 64) || block[0] * block[1] * block[2] > most_threads)
    fail("a block of %lld x %lld x %lld threads is past the limit of %d in all and 64 along z", block[0], block[1], block[2],
         most_threads);
  else if (grid[0] % call->kernel->cluster_blocks)
    fail("%lld blocks along x are no whole number of clusters of %d", grid[0], call->kernel->cluster_blocks);
  else if (shared_bytes < 0 || shared_bytes > call->module.most_shared_bytes)
    fail("%lld bytes of shared memory are past the limit of %lld on %s", shared_bytes, call->module.most_shared_bytes,
         call->module.architecture);
}

// The clusters are visited in steps of a random size that is coprime to their number.
static void run_grid(tir_Triple grid, tir_Triple block) {
  const u64 size = call->cluster.size(), count = (u64)grid.x * grid.y * grid.z / size;
  u64 step = call->random() % count, cluster = call->random() % count;
  while (std::gcd(step, count) != 1) ++step;
  for (u64 done = 0; done < count && call->failure.empty(); ++done, cluster = (cluster + step) % count) {
    each_block([&] {
      const u64 at = cluster * size + call->rank;
      poison(call->shared(), call->shared_bytes);
      start_block({{}, {u32(at % grid.x), u32(at / grid.x % grid.y), u32(at / grid.x / grid.y)}, block, grid});
    });
    run_cluster();
    each_block(check_warpgroups);
  }
}

static void check_margins() {
  for (const u8* margin : {call->shared() - MARGIN, call->shared() + call->shared_bytes})
    if (*margin != POISON || std::memcmp(margin, margin + 1, MARGIN - 1))
      fail("a store is out of bounds: it is at byte %td of shared memory, which has %u",
           std::find_if(margin, margin + MARGIN, [](u8 byte) { return byte != POISON; }) - call->shared(), call->shared_bytes);
}

}  // namespace emulator

void tir_launch(int kernel, const i64* grid, const i64* block, i64 shared_bytes, void** args) {
  call->kernel = &call->module.kernels[kernel], call->args = args;
  check_launch(grid, block, shared_bytes);
  if (call->failure.empty()) {
    call->shared_bytes = tir_max(shared_bytes - SHARED_SLACK, 0);
    call->enter(0);
    call->cluster.resize(call->kernel->cluster_blocks);
    each_block([] {
      call->arena.assign(MARGIN + call->shared_bytes + MARGIN, POISON);
      call->async_view.resize(call->shared_bytes + 1);
    });
    run_grid({u32(grid[0]), u32(grid[1]), u32(grid[2])}, {u32(block[0]), u32(block[1]), u32(block[2])});
    for (const LateWrite& write : call->late_writes) std::memcpy(write.to, write.values, write.bytes);
    call->late_writes.clear();
    each_block(check_margins);
    count_launch(grid, block, shared_bytes);
  }
  call->kernel = nullptr;
}

void tir_tensor_map(TensorMap* map, const void* data, int element_bytes, int rank, const i64* extents, const i64* stride_bytes,
                    const i64* box, int swizzle_bytes) {
  require_hopper("a tensor map");
  call->has_tensor_maps = true;
  if (rank < 2 || rank > 5) return fail("a tensor map has rank 2 to 5, not %d", rank);
  if (element_bytes < 1 || element_bytes > 8 || element_bytes & (element_bytes - 1))
    return fail("a tensor map's elements have 1, 2, 4 or 8 bytes, not %d", element_bytes);
  if (swizzle_bytes && swizzle_bytes != 32 && swizzle_bytes != 64 && swizzle_bytes != 128)
    return fail("a tensor map's swizzle is 0, 32, 64 or 128 bytes, not %d", swizzle_bytes);
  const bool is_empty = std::count(extents, extents + rank, 0);
  if (!is_empty) check_global("tensor map", data, 16);
  Tensor tensor = {(const u8*)data, {}, {}, {}, u8(rank), u8(element_bytes), u8(swizzle_bytes)};
  i64 box_bytes = element_bytes;
  for (int axis = 0; axis < rank; ++axis) {
    if (extents[axis] < 0 || extents[axis] > 1ll << 32)
      return fail("a tensor map's extents are at most 2^32, not %lld", extents[axis]);
    if (box[axis] < 1 || box[axis] > 256) return fail("a tensor map's box has sides of 1 to 256, not %lld", box[axis]);
    if (axis && !is_empty && (stride_bytes[axis] % 16 || (u64)stride_bytes[axis] >= 1ull << 40))
      return fail("a tensor map's strides are multiples of 16 bytes below 2^40, not %lld", stride_bytes[axis]);
    tensor.extents[axis] = extents[axis], tensor.strides[axis] = stride_bytes[axis], tensor.box[axis] = box[axis];
    box_bytes *= box[axis];
  }
  const i64 row_bytes = box[0] * element_bytes;
  if (row_bytes % 16) fail("the rows of a tensor map's box are multiples of 16 bytes, not %lld", row_bytes);
  // The card also takes shorter rows, whose layout is not emulated.
  if (swizzle_bytes && row_bytes != swizzle_bytes)
    fail("the rows of a tensor map's box must have the %d bytes of its swizzle, not %lld", swizzle_bytes, row_bytes);
  if (box_bytes > call->module.most_shared_bytes)
    fail("a tensor map's box of %lld bytes does not fit in shared memory", box_bytes);
  std::memcpy(map, &tensor, sizeof tensor);
}

void tir_clear_fault(int* device_pointer) { *device_pointer = 0; }

int tir_read_fault(int* device_pointer) { return *device_pointer; }

int tir_emulate(const tir_Module& module, void* const* arguments, const i64* sizes, char* scratch) {
  const char* seed = std::getenv("TIR_EMULATOR_SEED");
  Call own = {module, {(size_t)scratch}, seed ? std::strtoull(seed, nullptr, 10) : 0};
  for (int at = 0; at < module.argument_count; ++at) own.bases.push_back((size_t)arguments[at]);
  call = &own;
  const int status = module.entry(arguments, sizes, scratch);
  call = nullptr;
  if (own.failure.empty()) return status;
  std::snprintf(last_failure, sizeof last_failure, "%s", own.failure.c_str());
  if (caller_asks) return FAILED;
  std::fprintf(stderr, "%s\n", last_failure);
  std::_Exit(1);
}

// A status cannot carry a message. Unless the caller has said that it will ask for it, a failure prints it and ends the process.
TIR_EXPORT void tir_keep_failures() { caller_asks = true; }
TIR_EXPORT const char* tir_last_failure() { return last_failure; }
