// 16-bit floats and the tensor cores' instructions.
#pragma once

#include "memory.h"

namespace emulator {

static f32 as_float(u32 bits) { return __builtin_bit_cast(f32, bits); }
static u32 as_bits(f32 value) { return __builtin_bit_cast(u32, value); }
static f32 widen(bool is_bf16, u16 half) { return is_bf16 ? bf16_widen(half) : f16_widen(half); }

static void require_whole_warp(const char* instruction, u32 lanes) {
  if (lanes != ~0u) fail("%s needs all 32 threads of a warp, but only %d are left", instruction, __builtin_popcount(lanes));
}

// Where element `e` of a thread's accumulator lies in the product: each warp has 16 rows.
static int row_of(int thread, int e) { return thread / 32 * 16 + thread % 32 / 4 + e / 2 % 2 * 8; }
static int column_of(int thread, int e) { return e / 4 * 8 + thread % 4 * 2 + e % 2; }

// Appends the `rows` x 16 matrix that a wgmma descriptor gives, with the rows innermost.
static void read_operand(std::vector<u16>& values, u64 descriptor, bool is_mn_major, int rows) {
  if (descriptor >> 46 != 1 << 16)
    fail("the wgmma descriptor %#llx is not one with a 128-byte swizzle and no base offset, which is all that is emulated",
         descriptor);
  const auto field = [&](int at) { return u32(descriptor >> at & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), first = values.size();
  values.resize(first + rows * 16);
  for (int k = 0; k < 16; k += is_mn_major ? 1 : 8)
    for (int row = 0; row < rows; row += is_mn_major ? 8 : 1) {
      const u32 offset = is_mn_major ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : row / 8 * stride + row % 8 * 128 + k * 2;
      const u8* chunk = shared_at("a wgmma operand", swizzled(start + offset, 128), 16, 16);
      if (std::memcmp(chunk, async_view_of(chunk), 16))
        fail("wgmma reads byte %td of shared memory, which a store or cp.async wrote with no tir_fence_async after it",
             chunk - call->shared());
      for (int at = 0; at < 8; ++at)
        std::memcpy(&values[first + k * rows + row + at * (is_mn_major ? 1 : rows)], chunk + 2 * at, 2);
    }
}

static void read_operands(std::vector<u16>& values, const Product& product) {
  settle_fence();
  if (product.held_a) values.resize(64 * 16);
  else read_operand(values, product.a, product.a_mn_major, 64);
  read_operand(values, product.b, product.b_mn_major, product.columns);
}

static bool same_instruction(const Product& x, const Product& y) {
  return x.columns == y.columns && x.is_bf16 == y.is_bf16 && x.a_mn_major == y.a_mn_major && x.b_mn_major == y.b_mn_major &&
         x.a == y.a && x.b == y.b && !x.held_a == !y.held_a;
}

// The card may read an operand at any time from the issue to the wait, so one that changed in between is poison.
static void finish_product(Warpgroup& group, Thread* threads, size_t number) {
  static thread_local std::vector<u16> halves;
  const Product& product = threads->products.operations[number].second;
  const int columns = product.columns;
  halves.clear();
  read_operands(halves, product);
  f32 operands[(64 + 256) * 16], sums[64][256];
  const std::vector<u16>& at_issue = group.operands.front();
  for (size_t at = 0; at < halves.size(); ++at)
    operands[at] = widen(product.is_bf16, halves[at] == at_issue[at] ? halves[at] : 0xffff);
  group.operands.pop_front();
  for (int at = 0; at < 128 && product.held_a; ++at) {
    const Product& own = threads[at].products.operations[number].second;
    for (int e = 0; e < 8; ++e) {
      const u16 half = own.held_a[e] == own.held_at_issue[e] ? own.held_a[e] : 0xffff;
      operands[column_of(at, e) * 64 + row_of(at, e)] = widen(product.is_bf16, half);
    }
  }
  const f32 *a = operands, *b = operands + 64 * 16;
  for (int row = 0; row < 64; ++row)
    for (int column = 0; column < columns; ++column) {
      f32 sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[k * 64 + row] * b[k * columns + column];
      sums[row][column] = sum;
    }
  for (int at = 0; at < 128; ++at) {
    const Product& own = threads[at].products.operations[number].second;
    Accumulator& held = threads[at].accumulators[own.d];
    for (int e = 0; e < columns / 2; ++e) {
      if (as_bits(own.d[e]) != ~0u) fail("an accumulator was written while wgmma held it");
      held.values[e] += sums[row_of(at, e)][column_of(at, e)];
    }
    if (!--held.products) std::memcpy(own.d, held.values.data(), columns / 2 * sizeof(f32));
  }
}

static Warpgroup& warpgroup() {
  require_hopper("wgmma");
  const size_t number = call->thread->number / 128;
  if (number >= call->block.warpgroups.size()) fail("wgmma needs all 128 threads of a warpgroup");
  return call->block.warpgroups[number];
}

}  // namespace emulator

f32 bf16_widen(bf16 half) { return as_float((u32)half << 16); }

bf16 bf16_narrow(f32 value) { return value != value ? 0x7fff : (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16; }

f32 f16_widen(f16 half) {
  const u32 size = half & 0x7fff, sign = u32(half & 0x8000) << 16;
  if (size < 0x400) return as_float(sign | as_bits(size * 0x1p-24f));
  return as_float(sign | ((size << 13) + ((size >= 0x7c00 ? 255 - 31 : 127 - 15) << 23)));
}

f16 f16_narrow(f32 value) {
  const u32 size = as_bits(value) & 0x7fffffff, sign = as_bits(value) >> 16 & 0x8000;
  if (value != value) return 0x7fff;
  if (size < (127 - 14) << 23) return sign | (as_bits(as_float(size) + 0.5f) & 0x7ff);  // the sum is a multiple of 2^-24
  return sign | tir_min((size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
}

// Lane 8 m + r points at row r of matrix m. Each lane gets two neighbours from every matrix.
void tir_load_matrices(bool transposed, u32* registers, u32 address) {
  struct Load { bool transposed; u32* registers; const u8* row; };
  Load own = {transposed, registers, shared_at("ldmatrix", address, 16, 16)};
  gather("ldmatrix", ~0u, &own, [](Warp& warp, u32 lanes) {
    require_whole_warp("ldmatrix", lanes);
    u16 rows[32][8];
    for (int lane = 0; lane < 32; ++lane) std::memcpy(rows[lane], warp.operands<Load>(lane).row, 16);
    for (int lane = 0; lane < 32; ++lane) {
      const Load& load = warp.operands<Load>(lane);
      const int row = lane / 4, column = lane % 4 * 2;
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int at) -> u32 {
          return load.transposed ? rows[8 * matrix + at][row] : rows[8 * matrix + row][at];
        };
        load.registers[matrix] = element(column) | element(column + 1) << 16;
      }
    }
    warp.ready |= lanes;
  });
}

void tir_multiply(bool is_bf16, f32* d, const u32* a, u32 b0, u32 b1) {
  struct Fragments { bool is_bf16; f32* d; const u32* a; u32 b[2]; };
  Fragments own = {is_bf16, d, a, {b0, b1}};
  gather("mma.sync", ~0u, &own, [](Warp& warp, u32 lanes) {
    require_whole_warp("mma.sync", lanes);
    f32 a[16][16], b[16][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& given = warp.operands<Fragments>(lane);
      const auto element = [&](const u32* pairs, int e) { return widen(given.is_bf16, pairs[e / 2] >> e % 2 * 16); };
      for (int e = 0; e < 8; ++e) a[row_of(lane, e)][column_of(lane, e)] = element(given.a, e);
      for (int e = 0; e < 4; ++e) b[e / 2 * 8 + lane % 4 * 2 + e % 2][lane / 4] = element(given.b, e);
    }
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < 16; ++k)
        for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; ++lane)
      for (int e = 0; e < 4; ++e) warp.operands<Fragments>(lane).d[e] += sums[row_of(lane, e)][column_of(lane, e)];
    warp.ready |= lanes;
  });
}

void tir_wgmma_fence() { call->thread->has_fenced = true; }

void tir_wgmma_issue(int columns, bool is_bf16, bool a_mn_major, bool b_mn_major, f32* d, u64 a, u64 b, const u16* held_a) {
  Thread& thread = *call->thread;
  Warpgroup& group = warpgroup();
  if (!thread.has_fenced) fail("wgmma needs a tir_wgmma_fence before it");
  Product product = {columns, is_bf16, a_mn_major, b_mn_major, a, b, d, held_a, {}};
  if (held_a) std::memcpy(product.held_at_issue.data(), held_a, sizeof product.held_at_issue);
  if (++thread.products_issued > group.products_issued) {
    ++group.products_issued;
    read_operands(group.operands.emplace_back(), product);
  }
  thread.products.push(product);
  Accumulator& held = thread.accumulators[d];
  if (!held.products++) {
    held.values.assign(d, d + columns / 2);
    std::memset(d, POISON, columns / 2 * sizeof(f32));
  }
  if ((int)held.values.size() != columns / 2) fail("wgmmas of different shapes hold one accumulator");
}

void tir_wgmma_commit() { ++call->thread->products.groups; }

// The whole warpgroup meets here, so that any one of its threads may then hand the operands' memory back.
void tir_wgmma_wait_for(int pending) {
  warpgroup();
  size_t own = call->thread->products.due(pending);
  gather("wgmma.wait_group", ~0u, &own, [](Warp& warp, u32 lanes) {
    require_whole_warp("wgmma", lanes);
    Warpgroup& group = warpgroup();
    group.warps_waiting |= 1u << warp.threads->number / 32;
    if (__builtin_popcount(group.warps_waiting) < 4) return;
    Thread* threads = &call->block.threads[warp.threads->number / 128 * 128];
    const size_t count = *(size_t*)threads->operands;
    for (int at = 0; at < 128; ++at)
      if (*(size_t*)threads[at].operands != count) fail("the threads of a warpgroup wait for different numbers of wgmmas");
    for (int at = 0; at < 128; ++at)
      for (size_t number = 0; number < count; ++number)
        if (!same_instruction(threads[at].products.operations[number].second, threads->products.operations[number].second))
          fail("the threads of a warpgroup gave wgmma different descriptors or shapes");
    for (size_t number = 0; number < count; ++number) finish_product(group, threads, number);
    for (int at = 0; at < 128; ++at) threads[at].products.drop(count);
    wake_warps(group.warps_waiting);
    group.warps_waiting = 0;
  });
}
