/* The code of the intrinsics dot_u8i8: each of 16 sums gets the dot product of the same four bytes
 * with four of its own. */
#pragma once

TIR_INLINE void tir_dot_u8i8(i32* sums, const u8* shared, const i8* own) {
#ifdef __AVX512VNNI__
  typedef i32 Words __attribute__((vector_size(64), aligned(1)));
  i32 word;
  Words total = *(Words*)sums, bytes;
  __builtin_memcpy(&word, shared, sizeof word);
  __builtin_memcpy(&bytes, own, sizeof bytes);
  __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"((Words){0} + word), "v"(bytes));
  *(Words*)sums = total;
#else
  for (int j = 0; j < 16; ++j)
    for (int k = 0; k < 4; ++k) sums[j] += shared[k] * own[j * 4 + k];
#endif
}
