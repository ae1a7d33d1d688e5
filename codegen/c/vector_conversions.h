/* Conversions between vectors whose lanes differ in width, from N lanes of S to N lanes of T.
 *
 * Clang finds the instructions by itself. GCC 12 widens each half of a vector on its own, and
 * without AVX-512 it narrows to a quarter lane by lane. */
#pragma once

/* What is widened: an unsigned or a signed integer to an integer, or an i32 or an f32 to an f64. */
enum { TIR_UNSIGNED, TIR_SIGNED, TIR_WHOLE, TIR_SINGLE };

#ifdef __AVX512F__
#define TIR_HAS_MASKS 1
#else
#define TIR_HAS_MASKS 0
#endif

/* The operand `x` has at least 16 bytes, even if the instruction reads just 8. With AVX-512 it then
 * stays in a register, as GCC 12 crashes where it joins such a load to a mask. */
#define TIR_WIDENED(KIND, S, T, BYTES, instruction)                                               \
  if (kind == KIND && lane_bytes == sizeof(S) && bytes == BYTES) {                                \
    typedef i64 Word __attribute__((aligned(1), may_alias));                                      \
    typedef i64 Words __attribute__((vector_size(BYTES == 64 ? 32 : 16), aligned(1), may_alias)); \
    typedef S From __attribute__((vector_size(sizeof(Words))));                                   \
    typedef T To __attribute__((vector_size(BYTES), aligned(1), may_alias));                      \
    From x = (From)(BYTES == 16 ? (Words){*(const Word*)from} : *(const Words*)from);             \
    if (BYTES == 16 && TIR_HAS_MASKS) __asm__("" : "+x"(x));                                      \
    *(To*)to = instruction;                                                                       \
    return 1;                                                                                     \
  }
#define TIR_EXTENDED(S, T, BYTES, name, ...)                                       \
  TIR_WIDENED(TIR_UNSIGNED, S, T, BYTES, __builtin_ia32_pmovzx##name(__VA_ARGS__)) \
  TIR_WIDENED(TIR_SIGNED, S, T, BYTES, __builtin_ia32_pmovsx##name(__VA_ARGS__))

/* Doubles the width of each lane, to a vector of `bytes`. Returns 0 if it has no instruction. */
TIR_INLINE int tir_widened(int kind, int lane_bytes, int bytes, const void* from, void* to) {
#if defined(__AVX2__) && !defined(__clang__)
  TIR_EXTENDED(char, i16, 16, bw128, x)
  TIR_EXTENDED(char, i16, 32, bw256, x)
  TIR_EXTENDED(i16, i32, 16, wd128, x)
  TIR_EXTENDED(i16, i32, 32, wd256, x)
  TIR_EXTENDED(i32, i64, 32, dq256, x)
  TIR_WIDENED(TIR_WHOLE, i32, f64, 32, __builtin_ia32_cvtdq2pd256(x))
  TIR_WIDENED(TIR_SINGLE, f32, f64, 32, __builtin_ia32_cvtps2pd256(x))
#endif
#if defined(__AVX512BW__) && !defined(__clang__) /* with every lane */
  TIR_EXTENDED(char, i16, 64, bw512_mask, x, (To){0}, -1)
  TIR_EXTENDED(i16, i32, 64, wd512_mask, x, (To){0}, -1)
  TIR_EXTENDED(i32, i64, 64, dq512_mask, x, (To){0}, -1)
  TIR_WIDENED(TIR_WHOLE, i32, f64, 64, __builtin_ia32_cvtdq2pd512_mask(x, (To){0}, -1))
  TIR_WIDENED(TIR_SINGLE, f32, f64, 64, __builtin_ia32_cvtps2pd512_mask(x, (To){0}, -1, 4))
#endif
  (void)kind, (void)lane_bytes, (void)bytes, (void)from, (void)to;
  return 0;
}

/* T is twice as wide as S. */
#define TIR_WIDENING(S, T, N)                                           \
  TIR_INLINE T##x##N T##x##N##_from_##S(S##x##N from) {                 \
    const int of_integer = (S)-1 > 0 ? TIR_UNSIGNED : TIR_SIGNED;       \
    const int of_double = (S)0.5 != 0 ? TIR_SINGLE : TIR_WHOLE;         \
    const int kind = (T)0.5 != 0 ? of_double : of_integer;              \
    T##x##N to;                                                         \
    if (tir_widened(kind, sizeof(S), sizeof to, &from, &to)) return to; \
    return __builtin_convertvector(from, T##x##N);                      \
  }

#if defined(__AVX512VL__) || defined(__clang__)
#define TIR_NARROWS_AT_ONCE 1
#else
#define TIR_NARROWS_AT_ONCE 0
#endif

/* Integers, where T is a quarter as wide as S. */
#define TIR_NARROWING(S, T, N)                                                      \
  TIR_INLINE T##x##N T##x##N##_from_##S(S##x##N from) {                             \
    typedef i16 Shorts __attribute__((vector_size(2 * N)));                         \
    typedef i32 Ints __attribute__((vector_size(4 * N)));                           \
    if (TIR_NARROWS_AT_ONCE) return __builtin_convertvector(from, T##x##N);         \
    if (sizeof(S) == 8)                                                             \
      return __builtin_convertvector(__builtin_convertvector(from, Ints), T##x##N); \
    return __builtin_convertvector(__builtin_convertvector(from, Shorts), T##x##N); \
  }
