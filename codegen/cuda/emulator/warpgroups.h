// wgmma. Each warp of a warpgroup computes its own 16 rows, and waits for no other.
#pragma once

#include "matrices.h"

namespace emulator {

// Calls `visit(chunk, row, k)` for each 16 bytes of the matrix that a descriptor gives, with the place of their first element.
template <class Visit>
static void each_chunk(u64 descriptor, bool is_mn_major, int rows, int element_bytes, Visit visit) {
  if (descriptor >> 46 != 1 << 16)
    fail("the wgmma descriptor %#llx is not one with a 128-byte swizzle and no base offset, which is all that is emulated",
         descriptor);
  const auto field = [&](int at) { return u32(descriptor >> at & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  for (int k = 0; k < DEPTH_BYTES / element_bytes; k += is_mn_major ? 1 : 16 / element_bytes)
    for (int row = 0; row < rows; row += is_mn_major ? 8 : 1) {
      const u32 offset = is_mn_major ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : row / 8 * stride + row % 8 * 128 + k * element_bytes;
      visit(shared_at("a wgmma operand", swizzled(start + offset, 128), 16, 16), row, k);
    }
}

// Gives the values with the rows innermost, and notes the bytes that they came from.
static std::vector<f32> read_operand(Operands& operands, u64 descriptor, bool is_mn_major, int rows, tir_Factor type) {
  const int bytes = bytes_of(type);
  std::vector<f32> values(rows * DEPTH_BYTES / bytes);
  each_chunk(descriptor, is_mn_major, rows, bytes, [&](const u8* chunk, int row, int k) {
    operands.chunks.push_back(fenced_chunk("wgmma", chunk));
    for (int at = 0; at < 16 / bytes; ++at) values[k * rows + row + at * (is_mn_major ? 1 : rows)] = factor_at(type, chunk, at);
  });
  return values;
}

static Operands read_operands(const Product& product) {
  Operands operands = {product};
  if (!product.held_a) operands.a = read_operand(operands, product.a, product.a_mn_major, 64, product.a_type);
  operands.b = read_operand(operands, product.b, product.b_mn_major, product.columns, product.b_type);
  return operands;
}

static bool same_instruction(const Product& x, const Product& y) {
  return x.columns == y.columns && x.a_type == y.a_type && x.b_type == y.b_type && x.a_mn_major == y.a_mn_major &&
         x.b_mn_major == y.b_mn_major && x.a == y.a && x.b == y.b && !x.held_a == !y.held_a;
}

static Warpgroup& warpgroup() {
  require_hopper("wgmma");
  const size_t number = call->thread->number / 128;
  if (number >= call->block.warpgroups.size()) fail("wgmma needs all 128 threads of a warpgroup");
  return call->block.warpgroups[number];
}

// A warp may read the operands at any time from its issue to its wait. `threads` are those of one warp.
static void finish_product(Operands& operands, Thread* threads, size_t number) {
  const Product& product = operands.product;
  require_unchanged("wgmma", operands.chunks);
  const int columns = product.columns, depth = DEPTH_BYTES / bytes_of(product.a_type), first_row = threads->number % 128 / 32 * 16;
  f32 a[16][DEPTH_BYTES], sums[16][256];
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = threads[lane].products.operations[number].second;
    if (!same_instruction(own, product)) fail("the threads of a warpgroup gave wgmma different descriptors or shapes");
    if (!own.held_a) continue;
    if (std::memcmp(own.held_a, own.held_at_issue.data(), 16)) fail("an operand in registers was written while wgmma held it");
    for (int e = 0; e < 8; ++e) a[row_of(lane, e)][column_of(lane, e)] = factor_at(product.a_type, own.held_a, e);
  }
  for (int row = 0; row < 16; ++row) {
    std::fill_n(sums[row], columns, 0.f);
    for (int k = 0; k < depth; ++k) {
      const f32 left = product.held_a ? a[row][k] : operands.a[k * 64 + first_row + row], *right = &operands.b[k * columns];
      for (int column = 0; column < columns; ++column) sums[row][column] += left * right[column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    u32* d = threads[lane].products.operations[number].second.d;
    Accumulator& held = threads[lane].accumulators[d];
    for (int e = 0; e < columns / 2; ++e) {
      if (d[e] != ~0u) fail("an accumulator was written while wgmma held it");
      held.values[e] = plus(product.a_type, held.values[e], sums[row_of(lane, e)][column_of(lane, e)]);
    }
    if (!--held.products) std::memcpy(d, held.values.data(), columns / 2 * sizeof *d);
  }
}

// Only tir_pin keeps the compiler from moving a write past the fence, so the registers must be as they were there.
static void require_fenced(const void* registers, size_t bytes) {
  const std::vector<Pinned>& fenced = call->thread->fenced;
  for (auto pinned = fenced.rbegin(); pinned != fenced.rend(); ++pinned) {
    const size_t offset = (size_t)registers - (size_t)pinned->registers;
    if (offset >= pinned->bytes.size()) continue;
    if (offset + bytes <= pinned->bytes.size() && !std::memcmp(registers, &pinned->bytes[offset], bytes)) return;
    break;
  }
  fail("wgmma needs a tir_wgmma_fence, after a tir_pin of its registers and after the last write to them");
}

static void check_warpgroups() {
  for (size_t at = 0; at < 128 * call->block.warpgroups.size() && call->failure.empty(); ++at)
    if (call->block.threads[at].products_issued != call->block.threads[at / 128 * 128].products_issued)
      fail("wgmma needs all 128 threads of a warpgroup, but thread %zu issued another number of them than thread %zu", at,
           at / 128 * 128);
}

}  // namespace emulator

void tir_pin_bytes(const void* registers, int bytes) {
  call->thread->pinned.push_back({registers, {(const u8*)registers, (const u8*)registers + bytes}});
}

void tir_wgmma_fence() {
  Thread& thread = *call->thread;
  thread.fenced.swap(thread.pinned);
  thread.pinned.clear();
}

void tir_wgmma_issue(int columns, tir_Factor a_type, tir_Factor b_type, bool a_mn_major, bool b_mn_major, void* d, u64 a, u64 b,
                     const u16* held_a) {
  Thread& thread = *call->thread;
  Warpgroup& group = warpgroup();
  Product product = {columns, a_type, b_type, a_mn_major, b_mn_major, a, b, (u32*)d, held_a, {}};
  if (held_a) {
    require_fenced(held_a, sizeof product.held_at_issue);
    std::memcpy(product.held_at_issue.data(), held_a, sizeof product.held_at_issue);
  }
  if (thread.products_issued++ == group.products_finished + group.operands.size()) group.operands.push_back(read_operands(product));
  thread.products.push(product);
  Accumulator& held = thread.accumulators[product.d];
  if (!held.products++) {
    require_fenced(d, columns / 2 * sizeof *product.d);
    held.values.assign(product.d, product.d + columns / 2);
    std::memset(d, POISON, columns / 2 * sizeof *product.d);
  }
  if ((int)held.values.size() != columns / 2) fail("wgmmas of different shapes hold one accumulator");
}

void tir_wgmma_commit() { ++call->thread->products.groups; }

void tir_wgmma_wait_for(int pending) {
  warpgroup();
  size_t own = call->thread->products.due(pending);
  gather("wgmma.wait_group", ~0u, &own, [](Warp& warp, u32 lanes) {
    require_whole_warp("wgmma", lanes);
    Warpgroup& group = warpgroup();
    const size_t count = warp.operands<size_t>(0), first = warp.threads->products_issued - warp.threads->products.operations.size();
    for (int lane = 0; lane < 32; ++lane)
      if (warp.operands<size_t>(lane) != count) fail("the threads of a warp wait for different numbers of wgmmas");
    for (size_t number = 0; number < count; ++number) {
      Operands& operands = group.operands[first + number - group.products_finished];
      finish_product(operands, warp.threads, number);
      if (++operands.warps_finished == 4) group.operands.pop_front(), ++group.products_finished;
    }
    for (int lane = 0; lane < 32; ++lane) warp.threads[lane].products.drop(count);
    warp.ready |= lanes;
  });
}
