// Running a block's threads, and where they wait for each other.
#pragma once

#include <utility>

#include "proxies.h"

namespace emulator {

template <class Function>
static void each_bit(u32 bits, Function function) {
  for (; bits; bits &= bits - 1) function(__builtin_ctz(bits));
}

static int random_bit(u32 bits) {
  const int turn = call->random() % 32;
  return (__builtin_ctzll(((u64)bits << 32 | bits) >> turn) + turn) % 32;
}

static void sleep_at(const char* instruction) {
  call->thread->waits_at = instruction;
  call->thread->fiber.switch_to(call->scheduler);
}

static void wake(const Thread& thread) { call->block.warps[thread.number / 32].ready |= 1u << thread.number % 32; }

static void wake_warps(u32 warps) {
  each_bit(warps, [](int at) { call->block.warps[at].ready = call->block.warps[at].alive; });
}

static void act_if_gathered(Warp& warp, const Thread& first) {
  const u32 lanes = first.mask & warp.alive;
  bool is_complete = !(lanes & ~warp.gathered);
  if (!is_complete) return;
  each_bit(lanes,
           [&](int lane) { is_complete &= warp.threads[lane].action == first.action && warp.threads[lane].mask == first.mask; });
  if (!is_complete) return;
  warp.gathered &= ~lanes;
  if (lanes == warp.alive) count_requests(warp);
  first.action(warp, lanes);
}

// Waits for the lanes of `mask` that have not exited. The last to come does the action for all, and the action wakes them.
static void gather(const char* instruction, u32 mask, void* operands, Action action) {
  Thread& thread = *call->thread;
  Warp& warp = call->warp();
  if (!(mask >> thread.number % 32 & 1)) fail("the mask %#x of %s leaves out the thread itself", mask, instruction);
  thread.action = action, thread.mask = mask, thread.operands = operands;
  warp.gathered |= 1u << thread.number % 32;
  act_if_gathered(warp, thread);
  sleep_at(instruction);
}

// The card counts warps: one arrives, as 32 threads, when all its lanes that have not exited are there.
static void release_if_full(Barrier& barrier) {
  if (barrier.threads ? 32 * __builtin_popcount(barrier.warps) < barrier.threads : barrier.warps != call->block.warps_alive)
    return;
  settle_fence();
  wake_warps(barrier.warps);
  barrier = {};
}

static void wait_at_barrier(const char* instruction, int id, int threads) {
  using Arrival = std::pair<int, int>;
  Arrival own = {id, threads};
  gather(instruction, ~0u, &own, [](Warp& warp, u32 lanes) {
    const Arrival request = warp.operands<Arrival>(__builtin_ctz(lanes));
    Barrier& barrier = call->block.barriers[request.first];
    bool agree = !barrier.warps || barrier.threads == request.second;
    each_bit(lanes, [&](int lane) { agree &= warp.operands<Arrival>(lane) == request; });
    if (!agree) fail("threads at barrier %d disagree about its number or about how many take part", request.first);
    barrier.threads = request.second;
    barrier.warps |= 1u << warp.threads->number / 32;
    release_if_full(barrier);
  });
}

static void release_cluster_if_full() {
  for (size_t rank = 0; rank < call->cluster.size(); ++rank)
    if (call->block_of(rank).warps_at_cluster_barrier != call->block_of(rank).warps_alive) return;
  each_block([] { settle_fence(), wake_warps(std::exchange(call->block.warps_at_cluster_barrier, 0)); });
}

static void run_thread() {
  Fiber::land(call->scheduler);
  call->kernel->run(call->args);

  Thread& thread = *call->thread;
  if (!thread.stores.empty()) fail("a thread exits before it has waited for its TMA store");
  Warp& warp = call->warp();
  warp.alive &= ~(1u << thread.number % 32);
  each_bit(warp.gathered, [&](int lane) { act_if_gathered(warp, warp.threads[lane]); });
  if (!warp.alive) {
    count_requests(warp);
    call->block.warps_alive &= ~(1u << thread.number / 32);
    release_if_full(call->block.barriers[0]);
    release_cluster_if_full();
  }
  call->stacks.give_back(thread.fiber.stack);
  thread.waits_at = nullptr;
  thread.fiber.switch_to(call->scheduler, true);
}

static void report_deadlock() {
  const tir_Triple block = call->block.threads[0].place.block;
  std::map<std::string, std::vector<int>> waiting;
  for (const Thread& thread : call->block.threads)
    if (thread.waits_at) waiting[thread.waits_at].push_back(thread.number);
  std::string list;
  for (const auto& [instruction, numbers] : waiting)
    list += (list.empty() ? "" : ", ") + std::to_string(numbers.size()) + " at " + instruction + " (first thread " +
            std::to_string(numbers[0]) + ")";
  fail("deadlock in block (%u, %u, %u): all its remaining threads wait, %s", block.x, block.y, block.z, list.c_str());
}

static void start_block(tir_Place place) {
  const tir_Triple shape = place.threads;
  const u32 count = shape.x * shape.y * shape.z;
  Block& block = call->block;
  block.threads.clear(), block.warps.clear(), block.warpgroups.clear(), block.mbarriers.clear();
  block.threads.resize(count), block.warpgroups.resize(call->is_hopper() ? count / 128 : 0);
  block.owes_fence = false;
  block.unfenced.assign(call->has_tensor_maps ? call->shared_bytes / 16 + 1 : 0, {});
  for (u32 at = 0; at < count; ++at) {
    place.thread = {at % shape.x, at / shape.x % shape.y, at / shape.x / shape.y};
    block.threads[at].place = place, block.threads[at].number = at;
    if (at % 32 == 0) block.warps.push_back({&block.threads[at]});
    block.warps.back().ready = block.warps.back().alive |= 1u << at % 32;
    block.warps_alive |= 1u << at / 32;
  }
}

static u32 ready_warps(const Block& block) {
  u32 ready = 0;
  each_bit(block.warps_alive, [&](int at) { ready |= u32(block.warps[at].ready != 0) << at; });
  return ready;
}

// It runs until none of its lanes can, so it gets as far ahead of the others as the kernel's barriers let it.
static void run_warp(Warp& warp) {
  while (warp.ready && call->failure.empty()) {
    const int lane = random_bit(warp.ready);
    Thread& thread = warp.threads[lane];
    warp.ready &= ~(1u << lane);
    if (!thread.fiber.top) {
      char* stack = call->stacks.take();
      if (!stack) return fail("there is not enough memory for the stacks of the emulated threads");
      thread.fiber.prepare(stack, run_thread);
    }
    call->thread = &thread;
    call->scheduler.switch_to(thread.fiber);
    call->thread = nullptr;
  }
}

// A block too runs until it cannot.
static void run_cluster() {
  while (call->failure.empty()) {
    u32 alive = 0, ready = 0;
    for (size_t rank = 0; rank < call->cluster.size(); ++rank) {
      alive |= u32(call->block_of(rank).warps_alive != 0) << rank;
      ready |= u32(ready_warps(call->block_of(rank)) != 0) << rank;
    }
    if (!alive) return;
    call->enter(random_bit(ready ? ready : alive));
    if (!ready) return report_deadlock();
    while (const u32 warps = call->failure.empty() ? ready_warps(call->block) : 0) run_warp(call->block.warps[random_bit(warps)]);
  }
}

}  // namespace emulator

using namespace emulator;

const tir_Place* tir_place() { return &call->thread->place; }

void __syncthreads() { wait_at_barrier("__syncthreads", 0, 0); }

void tir_sync(int id, int threads) {
  if (id < 0 || id > 15 || threads <= 0 || threads % 32)
    fail("bar.sync takes a barrier from 0 to 15 and a positive multiple of 32 threads, not %d and %d", id, threads);
  wait_at_barrier("bar.sync", id, threads);
}

void tir_cluster_sync() {
  require_hopper("a cluster's barrier");
  gather("the cluster's barrier", ~0u, nullptr, [](Warp& warp, u32) {
    call->block.warps_at_cluster_barrier |= 1u << warp.threads->number / 32;
    release_cluster_if_full();
  });
}

void __syncwarp(u32 mask) {
  gather("__syncwarp", mask, nullptr, [](Warp& warp, u32 lanes) { warp.ready |= lanes; });
}

u64 tir_shuffle_xor(u32 mask, u64 bits, int distance, int width) {
  struct Exchange { u64 given, taken; int source; };
  const int lane = call->thread->number % 32, partner = (lane ^ distance) & 31;
  Exchange own = {bits, ~0ull, partner / width > lane / width ? lane : partner};  // a lane that takes no part gives poison
  gather("__shfl_xor_sync", mask, &own, [](Warp& warp, u32 lanes) {
    each_bit(lanes, [&](int lane) {
      Exchange& exchange = warp.operands<Exchange>(lane);
      if (lanes >> exchange.source & 1) exchange.taken = warp.operands<Exchange>(exchange.source).given;
    });
    warp.ready |= lanes;
  });
  return own.taken;
}
