// 16-bit floats, and the instructions by which one warp uses the tensor cores.
#pragma once

#include "memory.h"

namespace emulator {

static f32 as_float(u32 bits) { return __builtin_bit_cast(f32, bits); }
static u32 as_bits(f32 value) { return __builtin_bit_cast(u32, value); }

constexpr int DEPTH_BYTES = 32;  // along k, in one instruction

static int bytes_of(tir_Factor type) { return type == tir_Factor::f16 || type == tir_Factor::bf16 ? 2 : 1; }

// One instruction's sum of products of bytes is exact in f32 too.
static f32 factor_at(tir_Factor type, const void* elements, int at) {
  switch (type) {
    case tir_Factor::f16: return f16_widen(((const u16*)elements)[at]);
    case tir_Factor::bf16: return bf16_widen(((const u16*)elements)[at]);
    case tir_Factor::i8: return ((const i8*)elements)[at];
    default: return ((const u8*)elements)[at];
  }
}

// The bits of an accumulator's element, an f32 or an i32, after a sum is added.
static u32 plus(tir_Factor type, u32 bits, f32 sum) { return bytes_of(type) == 2 ? as_bits(as_float(bits) + sum) : bits + (i32)sum; }

static void require_whole_warp(const char* instruction, u32 lanes) {
  if (lanes != ~0u) fail("%s needs all 32 threads of a warp, but only %d are left", instruction, __builtin_popcount(lanes));
}

// Where element `e` of a thread's accumulator lies in the product: each warp has 16 rows.
static int row_of(int thread, int e) { return thread / 32 * 16 + thread % 32 / 4 + e / 2 % 2 * 8; }
static int column_of(int thread, int e) { return e / 4 * 8 + thread % 4 * 2 + e % 2; }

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
  note_generic(own.row);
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

void tir_multiply(tir_Factor a_type, tir_Factor b_type, void* d, const u32* a, u32 b0, u32 b1) {
  struct Fragments { tir_Factor a_type, b_type; u32* d; const u32* a; u32 b[2]; };
  Fragments own = {a_type, b_type, (u32*)d, a, {b0, b1}};
  gather("mma.sync", ~0u, &own, [](Warp& warp, u32 lanes) {
    require_whole_warp("mma.sync", lanes);
    const int run = 4 / bytes_of(warp.operands<Fragments>(0).a_type);  // the neighbours along k in one register
    f32 a[16][DEPTH_BYTES], b[DEPTH_BYTES][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& given = warp.operands<Fragments>(lane);
      for (int word = 0; word < 4; ++word)
        for (int at = 0; at < run; ++at) {
          const int group = lane / 4, k = lane % 4 * run + at;
          a[group + word % 2 * 8][k + word / 2 * 4 * run] = factor_at(given.a_type, given.a + word, at);
          if (word < 2) b[k + word * 4 * run][group] = factor_at(given.b_type, given.b + word, at);
        }
    }
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < 8 * run; ++k)
        for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& given = warp.operands<Fragments>(lane);
      for (int e = 0; e < 4; ++e) given.d[e] = plus(given.a_type, given.d[e], sums[row_of(lane, e)][column_of(lane, e)]);
    }
    warp.ready |= lanes;
  });
}
