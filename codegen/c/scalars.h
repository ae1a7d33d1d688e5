/* Types and scalar operators, for C and for CUDA.
 *
 * Define TIR_INLINE first, and TIR_MATH, which names a function of math.h. */
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef u8 boolean;
typedef u16 f16, bf16; /* their bits; arithmetic is in f32, rounded after each step */

/* Indices, and other signed integers */

TIR_INLINE i64 tir_min(i64 a, i64 b) { return a < b ? a : b; }
TIR_INLINE i64 tir_max(i64 a, i64 b) { return a > b ? a : b; }

/* The same number, which GCC's vectorizer cannot see through. Version 12.2 takes `(a + b + 1) >> 1`
 * for an average of unsigned numbers even if one of the two is signed. */
TIR_INLINE i64 tir_hidden(i64 a) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDA_ARCH__)
  __asm__("" : "+r"(a));
#endif
  return a;
}

/* Integers, as in NumPy. Division rounds down, and gives 0 for a divisor of 0. A shift may pass the
 * width. Narrower types use these functions too. */

TIR_INLINE u64 u64_div(u64 a, u64 b) { return b ? a / b : 0; }
TIR_INLINE u64 u64_mod(u64 a, u64 b) { return b ? a % b : 0; }
TIR_INLINE u64 u64_left(u64 a, u64 by) { return by < 64 ? a << by : 0; }
TIR_INLINE u64 u64_right(u64 a, u64 by) { return by < 64 ? a >> by : 0; }
TIR_INLINE u64 u64_maximum(u64 a, u64 b) { return a > b ? a : b; }
TIR_INLINE u64 u64_minimum(u64 a, u64 b) { return a < b ? a : b; }
TIR_INLINE u64 u64_pow(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
#ifdef __CUDA_ARCH__
TIR_INLINE int u64_popcount(u64 a) { return __popcll(a); }
#else
TIR_INLINE int u64_popcount(u64 a) { return __builtin_popcountll(a); }
#endif

/* C's own division of the least number by -1 traps. With a positive constant for `b` these have no
 * branch, so a compiler can move them out of a loop. */
TIR_INLINE i64 i64_div(i64 a, i64 b) {
  const i64 sign = a >> 63;
  if (b > 0) return (i64)((u64)(a ^ sign) / (u64)b) ^ sign;
  return b == 0 ? 0 : b == -1 ? (i64)-(u64)a : a / b - (a % b != 0 && (a ^ b) < 0);
}
TIR_INLINE i64 i64_mod(i64 a, i64 b) {
  if (b > 0) return (i64)((u64)a - (u64)i64_div(a, b) * (u64)b);
  return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0);
}
TIR_INLINE i64 i64_left(i64 a, i64 by) { return (i64)u64_left(a, by); }
TIR_INLINE i64 i64_right(i64 a, i64 by) { return a >> ((u64)by < 64 ? by : 63); }
TIR_INLINE i64 i64_abs(i64 a) { return a < 0 ? (i64)-(u64)a : a; }
TIR_INLINE i64 i64_pow(i64 base, i64 exponent) {
  return exponent >= 0 || base == 1 || base == -1 ? (i64)u64_pow(base, exponent) : 0;
}
TIR_INLINE int i64_popcount(i64 a) { return u64_popcount(i64_abs(a)); }

#include "integers.h"

/* Products. The compiler must fuse none with an addition on its own, or one stored value could get
 * two roundings. A machine that has no fused multiply-add rounds twice, everywhere, as the
 * library's fma would be far slower. */

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA) || \
    defined(__CUDACC__) || defined(TIR_EMULATED)
#define TIR_HAS_FMA
#endif

/* A product that is stored, or that an addition may meet. An exported file defines it for a
 * compiler that needs telling. */
#ifndef tir_rounded
#define tir_rounded(product) (product)
#endif

#ifdef __CUDA_ARCH__ /* these two are never fused, whatever the flags */
TIR_INLINE f32 f32_mul(f32 a, f32 b) { return __fmul_rn(a, b); }
TIR_INLINE f64 f64_mul(f64 a, f64 b) { return __dmul_rn(a, b); }
#else
TIR_INLINE f32 f32_mul(f32 a, f32 b) { return a * b; }
TIR_INLINE f64 f64_mul(f64 a, f64 b) { return a * b; }
#endif

#ifdef TIR_HAS_FMA
TIR_INLINE f32 f32_fma(f32 a, f32 b, f32 c) { return TIR_MATH(fmaf)(a, b, c); }
TIR_INLINE f64 f64_fma(f64 a, f64 b, f64 c) { return TIR_MATH(fma)(a, b, c); }
#else
TIR_INLINE f32 f32_fma(f32 a, f32 b, f32 c) { return tir_rounded(a * b) + c; }
TIR_INLINE f64 f64_fma(f64 a, f64 b, f64 c) { return tir_rounded(a * b) + c; }
#endif

/* Floats, as in NumPy. U is the unsigned integer of T's width, and `f` its suffix in math.h. */

#define TIR_FLOAT(T, U, f)                                                    \
  typedef union { T value; U bits; } T##_union;                               \
  TIR_INLINE U T##_bits(T value) {                                            \
    T##_union both;                                                           \
    both.value = value;                                                       \
    return both.bits;                                                         \
  }                                                                           \
  TIR_INLINE T T##_from_bits(U bits) {                                        \
    T##_union both;                                                           \
    both.bits = bits;                                                         \
    return both.value;                                                        \
  }                                                                           \
  /* A NaN goes through these two. */                                         \
  TIR_INLINE T T##_maximum(T a, T b) { return a != a || a > b ? a : b; }      \
  TIR_INLINE T T##_minimum(T a, T b) { return a != a || a < b ? a : b; }      \
  TIR_INLINE T T##_square(T a) { return T##_mul(a, a); }                      \
  TIR_INLINE T T##_fnma(T a, T b, T c) { return T##_fma(-a, b, c); }          \
  TIR_INLINE T T##_plus_square(T c, T a) { return T##_fma(a, a, c); }         \
  TIR_INLINE T T##_minus_square(T c, T a) { return T##_fma(-a, a, c); }       \
  TIR_INLINE T T##_rsqrt(T a) { return 1 / TIR_MATH(sqrt##f)(a); }            \
  TIR_INLINE T T##_sigmoid(T a) { return 1 / (1 + TIR_MATH(exp##f)(-a)); }    \
  /* GCC's vectorizer takes a bare square root for a power of one half. */    \
  TIR_INLINE T T##_pow(T a, T b) {                                            \
    if (b != (T)0.5) return TIR_MATH(pow##f)(a, b);                           \
    return a < 0 && a + a == a ? -a : TIR_MATH(sqrt##f)(a) + 0;               \
  }                                                                           \
  /* It has the sign of the divisor. */                                       \
  TIR_INLINE T T##_mod(T a, T b) {                                            \
    const T rest = TIR_MATH(fmod##f)(a, b);                                   \
    if (rest == 0) return TIR_MATH(copysign##f)((T)0, b);                     \
    return (rest < 0) != (b < 0) ? rest + b : rest;                           \
  }                                                                           \
  /* The quotient that goes with that remainder. */                           \
  TIR_INLINE T T##_div(T a, T b) {                                            \
    if (b == 0) return a / b;                                                 \
    const T rest = TIR_MATH(fmod##f)(a, b);                                   \
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)); \
    if (quotient == 0) return TIR_MATH(copysign##f)((T)0, a / b);             \
    const T whole = TIR_MATH(floor##f)(quotient);                             \
    return whole + (quotient - whole > 0.5f);                                 \
  }
TIR_FLOAT(f32, u32, f)
TIR_FLOAT(f64, u64, )

/* Rounds to the odd neighbour, so that a second rounding, to f16, gives what a single one would. */
TIR_INLINE f32 f32_odd(f64 a) {
  const f32 near = (f32)a;
  if (!(near < a || near > a)) return near;
  const int is_too_far = a < 0 ? near < a : near > a;
  return f32_from_bits((f32_bits(near) - is_too_far) | 1);
}

/* A float that is out of range becomes the least signed integer. */

TIR_INLINE i32 i32_from_float(f64 a) {
  return a >= -0x1p31 && a < 0x1p31 ? (i32)a : -0x7fffffff - 1;
}
TIR_INLINE i64 i64_from_float(f64 a) {
  return a >= -0x1p63 && a < 0x1p63 ? (i64)a : -0x7fffffffffffffffll - 1;
}
TIR_INLINE u64 u64_from_float(f64 a) {
  return a >= 0x1p63 && a < 0x1p64 ? (u64)a : (u64)i64_from_float(a);
}
