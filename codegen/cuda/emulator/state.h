// The emulated card: a call runs launches, a launch runs one cluster at a time, and a cluster runs one thread at a time.
// Most clusters are one block.
#pragma once

#include <array>
#include <cstdarg>
#include <cstdio>
#include <deque>
#include <map>
#include <string>

#include "calls.h"
#include "fibers.h"
#include "requests.h"

namespace emulator {

constexpr int POISON = 0xff;          // NaN in every float type
constexpr u32 SHARED_START = 1024;    // the shared address of `tir_shared_memory()`
constexpr u32 SHARED_SLACK = 1024;    // what the card may lose in aligning it
constexpr size_t MARGIN = 256 << 10;  // poison on both sides of shared memory, where stray plain accesses do no harm

struct Warp;
using Action = void (*)(Warp&, u32 lanes);

// Operations that are committed in groups, and finish when their group is waited for.
template <class Operation>
struct Queue {
  std::vector<std::pair<i64, Operation>> operations;
  i64 groups = 0;

  void push(const Operation& operation) { operations.emplace_back(groups, operation); }
  size_t due(int pending) const {
    size_t count = 0;
    while (count < operations.size() && operations[count].first < groups - pending) ++count;
    return count;
  }
  void drop(size_t count) { operations.erase(operations.begin(), operations.begin() + count); }
};

struct Copy {
  u8* to;
  const void* from;
  int bytes;
};

struct Product {
  int columns;
  tir_Factor a_type, b_type;
  bool a_mn_major, b_mn_major;
  u64 a, b;
  u32* d;
  const u16* held_a;  // the thread's part of a, if that is in registers
  std::array<u16, 8> held_at_issue;
};

// The bits of registers that wgmma holds.
struct Accumulator {
  int products = 0;
  std::vector<u32> values;
};

// Registers, as they were at a tir_pin.
struct Pinned {
  const void* registers;
  std::vector<u8> bytes;
};

// A part of shared memory, as it was when an asynchronous instruction began to read it.
struct Chunk {
  const u8* place;
  u8 bytes[16];
};

struct Tensor {
  const u8* data;
  i64 extents[5], strides[5];
  u16 box[5];
  u8 rank, element_bytes, swizzle_bytes;
};
static_assert(sizeof(Tensor) <= sizeof(TensorMap));

struct BoxCopy {
  u32 shared, bytes;
  Tensor tensor;
  int corner[5];
};

struct BoxStore {
  BoxCopy copy;
  std::vector<Chunk> chunks;
};

struct Thread {
  tir_Place place;
  int number;
  Fiber fiber;
  const char* waits_at = nullptr;
  Action action = nullptr;  // with `mask` and `operands`: the instruction that it does together with its warp
  u32 mask = 0;
  void* operands = nullptr;
  Queue<Copy> copies;
  Queue<Product> products;
  std::map<u32*, Accumulator> accumulators;
  size_t products_issued = 0;
  std::vector<Pinned> pinned, fenced;  // since the last wgmma fence, and before it
  std::vector<BoxStore> stores;        // by TMA, since the last wait
  u64 last_fence = 0;                  // its last proxy fence, by its number in the block
  Trail trail;
};

struct Warp {
  Thread* threads;
  u32 alive = 0, ready = 0, gathered = 0;  // a bit for each lane
  OpenRequests requests;
  std::vector<u32> unfenced;  // the chunks of shared memory that it has used since its last proxy fence

  template <class T>
  T& operands(int lane) { return *(T*)threads[lane].operands; }
};

// Of one wgmma, as they were when the first thread issued it.
struct Operands {
  Product product;
  std::vector<Chunk> chunks;
  std::vector<f32> a, b;
  int warps_finished = 0;
};

struct Warpgroup {
  size_t products_finished = 0;
  std::deque<Operands> operands;  // of the products after those
};

// The generic accesses to 16 bytes of shared memory that no proxy fence has followed.
struct Unfenced {
  u32 warps = 0;
  u64 fences_before = 0;  // in the block, before the last of them
};

struct Barrier {
  u32 warps = 0;
  int threads = 0;  // 0 for all that have not exited
};

struct LateWrite {
  u8* to;
  size_t bytes;
  u8 values[16];
};

struct MBarrier {
  int arrivals, missing;
  u32 parity = 0;
  i64 bytes = 0;
  std::deque<BoxCopy> copies;
  std::vector<Thread*> waiters;
};

struct Block {
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<Barrier, 16> barriers;
  std::map<u32, MBarrier> mbarriers;
  u32 warps_alive = 0;
  bool owes_fence = false;
  u64 fences = 0;
  std::vector<Unfenced> unfenced;
  u32 warps_at_cluster_barrier = 0;
};

// A block of the cluster while another one runs.
struct Parked {
  Block block;
  std::vector<u8> arena, async_view;
};

struct Call {
  const tir_Module& module;
  std::vector<size_t> bases;  // where the buffers in global memory start
  u64 random_state;
  std::string failure;
  Stacks stacks;
  Fiber scheduler;

  const tir_Kernel* kernel = nullptr;
  void** args = nullptr;
  std::vector<u8> arena;       // a margin, shared memory, a margin
  std::vector<u8> async_view;  // shared memory as TMA and wgmma see it: without the plain writes since the last proxy fence
  u32 shared_bytes = 0;
  bool has_tensor_maps = false;
  std::vector<LateWrite> late_writes;  // of this launch's TMA stores
  Block block;
  Thread* thread = nullptr;
  std::vector<Parked> cluster;  // by rank
  size_t rank = 0;              // of the block that `block`, `arena` and `async_view` hold

  void enter(size_t other) {
    if (other == rank) return;
    for (Parked* parked : {&cluster[rank], &cluster[other]})
      std::swap(block, parked->block), arena.swap(parked->arena), async_view.swap(parked->async_view);
    rank = other;
  }
  const Block& block_of(size_t other) const { return other == rank ? block : cluster[other].block; }
  u8* shared() { return arena.data() + MARGIN; }
  Warp& warp() { return block.warps[thread->number / 32]; }
  bool is_hopper() const { return !std::strcmp(module.architecture, "sm_90a"); }
  u64 random() {  // SplitMix64
    u64 z = random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
};

static thread_local Call* call;

// Calls `visit` with each block of the cluster entered in turn.
template <class Visit>
static void each_block(Visit visit) {
  const size_t own = call->rank;
  for (size_t rank = 0; rank < call->cluster.size(); ++rank) call->enter(rank), visit();
  call->enter(own);
}

// Records the call's first failure. On a fiber it does not return.
__attribute__((format(printf, 1, 2), cold)) static void fail(const char* format, ...) {
  char cause[600], where[200] = "";
  va_list values;
  va_start(values, format);
  std::vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  if (const Thread* thread = call->thread) {
    const auto [t, b, threads, blocks] = thread->place;
    std::snprintf(where, sizeof where, ", thread (%u, %u, %u) of block (%u, %u, %u)", t.x, t.y, t.z, b.x, b.y, b.z);
  }
  if (call->failure.empty())
    call->failure = (call->kernel ? "kernel " + (call->kernel->name + std::string(where)) + ": " : "") + cause;
  if (call->thread) call->thread->fiber.switch_to(call->scheduler, true);
}

static void require_hopper(const char* instruction) {
  if (!call->is_hopper()) fail("%s needs sm_90a, but the module is for %s", instruction, call->module.architecture);
}

}  // namespace emulator
