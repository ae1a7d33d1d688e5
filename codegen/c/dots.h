/* The code of the intrinsics in tir/targets/dots.py: each of 16 sums gets the dot product of the
 * same few integers with as many of its own. */
#pragma once

#define TIR_PLAIN_DOT(TERMS)   \
  for (int j = 0; j < 16; ++j) \
    for (int k = 0; k < TERMS; ++k) sums[j] += shared[k] * own[j * TERMS + k];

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
  TIR_PLAIN_DOT(4)
#endif
}

#ifdef __AVX512BW__
#define TIR_DOT_BYTES 64
#else
#define TIR_DOT_BYTES 32
#endif

/* vpmaddwd is exact: its one overflow, with four operands of -32768, wraps as an addition does.
 * vpmaddubsw would take bytes as they are, but it saturates. */
#ifdef __AVX2__
#define TIR_PAIRS(T)                                                                   \
  typedef i32 Words __attribute__((vector_size(TIR_DOT_BYTES), aligned(1)));           \
  typedef i16 Shorts __attribute__((vector_size(TIR_DOT_BYTES)));                      \
  typedef T Own __attribute__((vector_size(TIR_DOT_BYTES / 2 * sizeof(T)), aligned(1))); \
  i32 word;                                                                            \
  __builtin_memcpy(&word, shared, sizeof word);                                        \
  TIR_UNROLL for (int j = 0; j < 16; j += TIR_DOT_BYTES / 4) {                         \
    const Own given = *(const Own*)(own + 2 * j);                                      \
    Words total = *(Words*)(sums + j), products;                                       \
    Shorts pairs;                                                                      \
    if (sizeof(T) > 1 || !tir_widened(TIR_SIGNED, 1, sizeof pairs, &given, &pairs))    \
      pairs = __builtin_convertvector(given, Shorts);                                  \
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"                                 \
            : "+v"(total), "=&v"(products)                                             \
            : "v"((Words){0} + word), "v"(pairs));                                     \
    *(Words*)(sums + j) = total;                                                       \
  }
#else
#define TIR_PAIRS(T) TIR_PLAIN_DOT(2)
#endif

TIR_INLINE void tir_dot_i16i8(i32* sums, const i16* shared, const i8* own) { TIR_PAIRS(i8) }
TIR_INLINE void tir_dot_i16i16(i32* sums, const i16* shared, const i16* own) { TIR_PAIRS(i16) }
