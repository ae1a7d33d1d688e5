/* Types and scalar operators, for C and for CUDA. Define TIR_INLINE first, and TIR_MATH, which names a function of math.h. */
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

/* Indices */

TIR_INLINE i64 tir_min(i64 a, i64 b) { return a < b ? a : b; }
TIR_INLINE i64 tir_max(i64 a, i64 b) { return a > b ? a : b; }

/* Integers, as in NumPy: division rounds down and gives 0 for a zero divisor; a shift may pass the width. */

TIR_INLINE i64 i64_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? (i64)-(u64)a : a / b - (a % b != 0 && (a ^ b) < 0); }
TIR_INLINE i64 i64_mod(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0); }
TIR_INLINE u64 u64_div(u64 a, u64 b) { return b ? a / b : 0; }
TIR_INLINE u64 u64_mod(u64 a, u64 b) { return b ? a % b : 0; }
TIR_INLINE u64 u64_left(u64 a, u64 by) { return by < 64 ? a << by : 0; }
TIR_INLINE u64 u64_right(u64 a, u64 by) { return by < 64 ? a >> by : 0; }
TIR_INLINE i64 i64_left(i64 a, i64 by) { return (i64)u64_left(a, by); }
TIR_INLINE i64 i64_right(i64 a, i64 by) { return a >> ((u64)by < 64 ? by : 63); }
TIR_INLINE i64 i64_abs(i64 a) { return a < 0 ? (i64)-(u64)a : a; }
TIR_INLINE u64 u64_maximum(u64 a, u64 b) { return a > b ? a : b; }
TIR_INLINE u64 u64_minimum(u64 a, u64 b) { return a < b ? a : b; }

TIR_INLINE u64 u64_pow(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
TIR_INLINE i64 i64_pow(i64 base, i64 exponent) { return exponent >= 0 || base == 1 || base == -1 ? (i64)u64_pow(base, exponent) : 0; }

#include "integers.h"

/* Products. The compiler must fuse none with an addition on its own, or one stored value could get two roundings.
 * A machine that has no fused multiply-add rounds twice, everywhere, as the library's fma would be far slower. */

#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA) || defined(__CUDACC__) || defined(TIR_EMULATED)
#define TIR_HAS_FMA
#endif

/* A product that is stored, or that an addition may meet. An exported file defines it for a compiler that needs telling. */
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

/* Floats. NaN goes through maximum and minimum. One that no integer holds converts to the least integer. */

#define TIR_FLOAT(T, f)                                                                         \
  TIR_INLINE T T##_maximum(T a, T b) { return a != a || a > b ? a : b; }                        \
  TIR_INLINE T T##_minimum(T a, T b) { return a != a || a < b ? a : b; }                        \
  TIR_INLINE T T##_square(T a) { return T##_mul(a, a); }                                        \
  TIR_INLINE T T##_plus_square(T c, T a) { return T##_fma(a, a, c); }                           \
  TIR_INLINE T T##_minus_square(T c, T a) { return T##_fma(-a, a, c); }                         \
  TIR_INLINE T T##_rsqrt(T a) { return 1 / TIR_MATH(sqrt##f)(a); }                              \
  TIR_INLINE T T##_mod(T a, T b) {                                                              \
    T rest = TIR_MATH(fmod##f)(a, b);                                                           \
    return rest == 0 ? TIR_MATH(copysign##f)((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;   \
  }                                                                                             \
  TIR_INLINE T T##_div(T a, T b) {                                                              \
    if (b == 0) return a / b;                                                                   \
    T rest = TIR_MATH(fmod##f)(a, b), quotient = (a - rest) / b;                                \
    quotient -= rest != 0 && (rest < 0) != (b < 0);                                             \
    T whole = TIR_MATH(floor##f)(quotient);                                                     \
    return quotient == 0 ? TIR_MATH(copysign##f)((T)0, a / b) : whole + (quotient - whole > 0.5f); \
  }
TIR_FLOAT(f32, f)
TIR_FLOAT(f64, )

/* Rounds to the odd neighbour, so that a second rounding, to f16, gives what a single one would. */
TIR_INLINE f32 f32_odd(f64 a) {
  union { f32 value; u32 bits; } near = {(f32)a};
  if (near.value < a || near.value > a) near.bits = (near.bits - (a < 0 ? near.value < a : near.value > a)) | 1;
  return near.value;
}

TIR_INLINE i32 i32_from_float(f64 a) { return a >= -0x1p31 && a < 0x1p31 ? (i32)a : -0x7fffffff - 1; }
TIR_INLINE i64 i64_from_float(f64 a) { return a >= -0x1p63 && a < 0x1p63 ? (i64)a : -0x7fffffffffffffffll - 1; }
TIR_INLINE u64 u64_from_float(f64 a) { return a >= 0x1p63 && a < 0x1p64 ? (u64)a : (u64)i64_from_float(a); }
