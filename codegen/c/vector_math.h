/* Functions on vectors, with no branch and within 4 ulp.
 *
 * An operator whose row lists a type under `vectors` is a function here, such as f32x8_exp, that
 * this type's TIR_FUNCTIONS defines. V is N lanes of T, and M is its mask. Each polynomial is a
 * minimax fit to the relative error of its function, unless it is said to be Taylor's. */
#pragma once

#define TIR_FUNCTIONS_f32(N)                                                                      \
  TIR_EXP(f32, f32x##N, i32x##N, 23, 0x1.62ep-1, 0x1.0bfbe8e7bcd5ep-15, -87.3365f, 0x1.62e42ep6f, \
          0x1.0fa828p-7, 0x1.573a68p-5, 0x1.555a6cp-3, 0x1.fffdc6p-2, 0x1.fffff6p-1)              \
  TIR_OF_ANY_FLOAT(f32, f, N, f32x##N, i32x##N)                                                   \
  TIR_EXPONENTIALS(f32x##N, i32x##N)                                                              \
  TIR_LOGARITHMS(f32x##N, i32x##N)

/* The polynomial is Taylor's. */
#define TIR_FUNCTIONS_f64(N)                                                                  \
  TIR_EXP(f64, f64x##N, i64x##N, 52, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33, -708.3964,       \
          0x1.62e42fefa39efp9, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,  \
          1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1) \
  TIR_OF_ANY_FLOAT(f64, , N, f64x##N, i64x##N)

/* exp(x) = 2^n exp(r), where n = round(x / ln 2) and r = x - n ln 2.
 *
 * ln 2 comes in two parts, so that the product of n and the first is exact. Results are 0 for x
 * under LEAST, where they would be denormal, and infinite for x over MOST. The last arguments are
 * the factors of the polynomial for exp(r), from the highest power down to the first. */
#define TIR_EXP(T, V, M, MANTISSA, LN2_HIGH, LN2_LOW, LEAST, MOST, ...)                           \
  TIR_INLINE V V##_exp(V x) {                                                                     \
    const T factors[] = {__VA_ARGS__, 1};                                                         \
    const V shift = V##_splat((T)(3ll << (MANTISSA - 1))); /* n lands in its low bits */          \
    const V shifted = V##_fma_by(x, (T)0x1.71547652b82fep0, shift), n = shifted - shift;          \
    const V r = V##_fma_by(n, (T)-LN2_LOW, V##_fma_by(n, (T)-LN2_HIGH, x));                       \
    const V sum = V##_horner(r, sizeof factors / sizeof(T), factors);                             \
    const M scaled = (M)sum + (M)shifted * (((M){0} + 1) << MANTISSA); /* n joins the exponent */ \
    const V finite = (V)(scaled & (M)(x >= (T)LEAST));                                            \
    return V##_select((M)(x <= (T)MOST), finite, x + (T)__builtin_inf());                         \
  }

/* GCC may make two halves of a loop over the lanes, and pass them through memory. */
TIR_INLINE int tir_roots(int lane_bytes, int bytes, void* x) {
#if defined(__AVX__)
  typedef f32 F __attribute__((vector_size(32), aligned(1), may_alias));
  typedef f64 D __attribute__((vector_size(32), aligned(1), may_alias));
  if (bytes == 32 && lane_bytes == 4) return *(F*)x = __builtin_ia32_sqrtps256(*(F*)x), 1;
  if (bytes == 32 && lane_bytes == 8) return *(D*)x = __builtin_ia32_sqrtpd256(*(D*)x), 1;
#endif
  (void)lane_bytes, (void)bytes, (void)x;
  return 0;
}

/* `f` is the type's suffix in math.h. */
#define TIR_OF_ANY_FLOAT(T, f, N, V, M)                                                   \
  TIR_INLINE V V##_copysign(V size, V sign) {                                             \
    const M sign_bit = (M)V##_splat(-(T)0);                                               \
    return (V)(((M)size & ~sign_bit) | ((M)sign & sign_bit));                             \
  }                                                                                       \
  TIR_INLINE V V##_sigmoid(V x) { return 1 / (1 + V##_exp(-x)); }                         \
  /* With no errno to set, compilers make one instruction of the loop. */                 \
  TIR_INLINE V V##_sqrt(V x) {                                                            \
    if (tir_roots(sizeof(T), sizeof x, &x)) return x;                                     \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) x[lane] = __builtin_sqrt##f(x[lane]); \
    return x;                                                                             \
  }                                                                                       \
  TIR_INLINE V V##_rsqrt(V x) { return 1 / V##_sqrt(x); }

/* The rest is for f32. Adding 0x1.8p23 to a number rounds it, and leaves it in the low bits. */

#define TIR_EXPONENTIALS(V, M)                                                                     \
  /* A NaN stays one. */                                                                           \
  TIR_INLINE V V##_at_most(V x, f32 most) {                                                        \
    return V##_select((M)(x > most), V##_splat(most), x);                                          \
  }                                                                                                \
  TIR_INLINE V V##_size_up_to(V x, f32 most) { return V##_at_most((V)((M)x & 0x7fffffff), most); } \
  /* Exact on whole numbers. Results under the least normal number are 0. */                       \
  TIR_INLINE V V##_exp2(V x) {                                                                     \
    const f32 factors[] = {0x1.5bd978p-10, 0x1.3ce8b2p-7, 0x1.c6b6dap-5,                           \
                           0x1.ebf9c2p-3,  0x1.62e42ap-1, 1};                                      \
    const V shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);                                \
    const M scaled = (M)V##_horner(r, 6, factors) + (M)shifted * 0x800000;                         \
    return V##_select((M)(x < 128), (V)(scaled & (M)(x >= -126)), x + __builtin_inff());           \
  }                                                                                                \
  /* unit (exp(x) - 1) = s (exp(r) - 1) + s - unit, where s = 2^n unit must be a normal number.    \
   * The unit is a power of 2. This form keeps the digits of a small result. */                    \
  TIR_INLINE V V##_expm1_times(V x, f32 unit) {                                                    \
    const f32 factors[] = {0x1.6b9c62p-10, 0x1.122546p-7, 0x1.5556f2p-5,                           \
                           0x1.5554b4p-3,  0x1.fffffep-2};                                         \
    const V shifted = V##_fma_by(x, 0x1.715476p0f, V##_splat(0x1.8p23f)), n = shifted - 0x1.8p23f; \
    const V r = V##_fma_by(n, -0x1.0bfbe8p-15f, V##_fma_by(n, -0x1.62ep-1f, x));                   \
    const V s = (V)((M)shifted * 0x800000 + (i32)f32_bits(unit));                                  \
    return V##_fma(V##_fma(V##_horner(r, 5, factors), r * r, r), s, s - unit);                     \
  }                                                                                                \
  /* Past the clamps the result is -1 or infinite. It is halved at first, as n may be 128. */      \
  TIR_INLINE V V##_expm1(V x) {                                                                    \
    const V clamped = V##_at_most(-V##_at_most(-x, 20), 89);                                       \
    return V##_copysign(2 * V##_expm1_times(clamped, 0.5f), x);                                    \
  }                                                                                                \
  TIR_INLINE V V##_tanh(V x) {                                                                     \
    const V grown = V##_expm1_times(2 * V##_size_up_to(x, 10), 1);                                 \
    return V##_copysign(grown / (grown + 2), x);                                                   \
  }                                                                                                \
  /* log(1 - erf(x)) = x p(x) - x */                                                               \
  TIR_INLINE V V##_erf(V x) {                                                                      \
    const f32 p[] = {-0x1.52bacep-15, 0x1.8d379cp-12, -0x1.46ace8p-10, -0x1.bde766p-13,            \
                     0x1.3ca33ep-6,   -0x1.a5221p-4,  -0x1.45f294p-1,  -0x1.06ebaep-3};            \
    const V size = V##_size_up_to(x, 4);                                                           \
    return V##_copysign(V##_expm1_times(V##_fma(V##_horner(size, 8, p), size, -size), 1), x);      \
  }

/* x = 2^n (1 + r), where 1 + r is between the roots of 1/2 and 2, and log(1 + r) = r + r^2 p. */
#define TIR_LOGARITHMS(V, M)                                                                      \
  typedef struct { V n, r, p; } V##_reduced;                                                      \
  TIR_INLINE V##_reduced V##_reduce(V x) {                                                        \
    const f32 factors[] = {0x1.660338p-4, -0x1.251124p-3, 0x1.317ee4p-3, -0x1.535aaap-3,          \
                           0x1.98d33p-3,  -0x1.0004aep-2, 0x1.5556f2p-2, -0x1.fffffap-2};         \
    const i32 root_of_half = 0x3f3504f3;                                                          \
    const M is_denormal = (M)(x < 0x1p-126f);                                                     \
    const M bits = (M)V##_select(is_denormal, x * 0x1p23f, x) - root_of_half;                     \
    const V n = __builtin_convertvector((bits >> 23) - (is_denormal & 23), V);                    \
    const V r = (V)((bits & 0x7fffff) + root_of_half) - 1;                                        \
    const V##_reduced reduced = {n, r, V##_horner(r, 8, factors)};                                \
    return reduced;                                                                               \
  }                                                                                               \
  /* Any logarithm of x, given its value where x is positive and finite. */                       \
  TIR_INLINE V V##_logarithm_or(V x, V finite) {                                                  \
    const V itself_or_nan = (V)((M)x | (M)(x < 0)); /* all ones is a NaN */                       \
    const V other = V##_select((M)(x == 0), V##_splat(-__builtin_inff()), itself_or_nan);         \
    return V##_select((M)(x > 0) & (M)(x < __builtin_inff()), finite, other);                     \
  }                                                                                               \
  TIR_INLINE V V##_log(V x) {                                                                     \
    const V##_reduced of = V##_reduce(x);                                                         \
    const V small = V##_fma(of.p, of.r * of.r, of.n * 0x1.0bfbe8p-15f);                           \
    return V##_logarithm_or(x, V##_fma_by(of.n, 0x1.62ep-1f, small + of.r));                      \
  }                                                                                               \
  /* Exact on powers of 2. The factors are the two parts of 1 / ln 2. */                          \
  TIR_INLINE V V##_log2(V x) {                                                                    \
    const V##_reduced of = V##_reduce(x);                                                         \
    const V small = V##_fma_by(of.p * (of.r * of.r), 0x1.715476p0f, of.r * 0x1.4ae0cp-26f);       \
    return V##_logarithm_or(x, V##_fma_by(of.r, 0x1.715476p0f, small) + of.n);                    \
  }                                                                                               \
  /* log(sum + lost) is log(sum) + lost / sum, where `lost` is what rounding the sum has lost. */ \
  TIR_INLINE V V##_log1p(V x) {                                                                   \
    const V sum = 1 + x, lost = x - (sum - 1);                                                    \
    const M has_lost = (M)(sum > 0) & (M)(sum < __builtin_inff());                                \
    return V##_copysign(V##_log(sum) + (V)((M)(lost / sum) & has_lost), x);                       \
  }
