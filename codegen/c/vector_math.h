/* Functions on the vectors of tir.h, with no branch and within 4 ulp. */
#pragma once

/* exp(x) = 2^n exp(r), where n = round(x / ln 2) and r = x - n ln 2. Results under the least normal number are 0.
 * For f32 the polynomial has the least relative error that degree 5 allows; for f64 it is Taylor's. */

#define TIR_EXP_f32(N) TIR_EXP(f32, f32x##N, i32x##N, 23, 0x1.62ep-1, 0x1.0bfbe8e7bcd5ep-15, -87.3365f, 0x1.62e42ep6f, \
  0x1.0fa828p-7, 0x1.573a68p-5, 0x1.555a6cp-3, 0x1.fffdc6p-2, 0x1.fffff6p-1)
#define TIR_EXP_f64(N) TIR_EXP(f64, f64x##N, i64x##N, 52, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33, -708.3964, 0x1.62e42fefa39efp9, \
  1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320, 1. / 5040,                               \
  1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1)
#define TIR_EXP(T, V, M, MANTISSA, LN2_HIGH, LN2_LOW, LEAST, MOST, ...)                                \
  TIR_INLINE V V##_exp(V x) {                                                                          \
    const T factors[] = {__VA_ARGS__, 1};                                                              \
    const V shift = V##_splat((T)(3ll << (MANTISSA - 1))); /* adding it leaves n in the lowest bits */ \
    const V shifted = V##_fma_by(x, (T)0x1.71547652b82fep0, shift), n = shifted - shift;               \
    const V r = V##_fma_by(n, (T)-LN2_LOW, V##_fma_by(n, (T)-LN2_HIGH, x));                            \
    const V sum = V##_horner(r, sizeof factors / sizeof(T), factors);                                  \
    const M scaled = (M)sum + (M)shifted * (((M){0} + 1) << MANTISSA); /* n joins the exponent */      \
    return V##_select((M)(x <= (T)MOST), (V)(scaled & (M)(x >= (T)LEAST)), x + (T)__builtin_inf());    \
  }

/* The other functions, for f32. Each polynomial is a minimax fit to the relative error of its function. */

#define TIR_FUNCTIONS(N) TIR_FUNCTIONS_(N, f32x##N, i32x##N)
#define TIR_FUNCTIONS_(N, V, M)                                                                                            \
  TIR_INLINE V V##_with_sign_of(V size, V x) { return (V)(((M)size & 0x7fffffff) | ((M)x & ~0x7fffffff)); }                \
  TIR_INLINE V V##_size_up_to(V x, f32 most) {                                                                             \
    const V size = (V)((M)x & 0x7fffffff);                                                                                 \
    return V##_select((M)(size > most), V##_splat(most), size);                                                            \
  }                                                                                                                        \
  /* exp(x) - 1 = 2^n (exp(r) - 1) + 2^n - 1, for |x| <= 20. It keeps the digits of a small result. */                     \
  TIR_INLINE V V##_expm1(V x) {                                                                                            \
    const V shifted = V##_fma_by(x, 0x1.715476p0f, V##_splat(0x1.8p23f)), n = shifted - 0x1.8p23f;                         \
    const V r = V##_fma_by(n, -0x1.0bfbe8p-15f, V##_fma_by(n, -0x1.62ep-1f, x));                                           \
    const V scale = (V)((M)shifted * 0x800000 + 0x3f800000);                                                               \
    const f32 factors[] = {0x1.6b9c62p-10, 0x1.122546p-7, 0x1.5556f2p-5, 0x1.5554b4p-3, 0x1.fffffep-2};                    \
    return V##_fma(V##_fma(V##_horner(r, 5, factors), r * r, r), scale, scale - 1);                                        \
  }                                                                                                                        \
  TIR_INLINE V V##_tanh(V x) {                                                                                             \
    const V grown = V##_expm1(2 * V##_size_up_to(x, 10));                                                                  \
    return V##_with_sign_of(grown / (grown + 2), x);                                                                       \
  }                                                                                                                        \
  /* log(1 - erf(x)) = x p(x) - x */                                                                                       \
  TIR_INLINE V V##_erf(V x) {                                                                                              \
    const f32 p[] = {-0x1.52bacep-15, 0x1.8d379cp-12, -0x1.46ace8p-10, -0x1.bde766p-13,                                    \
                     0x1.3ca33ep-6, -0x1.a5221p-4, -0x1.45f294p-1, -0x1.06ebaep-3};                                        \
    const V size = V##_size_up_to(x, 4);                                                                                   \
    return V##_with_sign_of(V##_expm1(V##_fma(V##_horner(size, 8, p), size, -size)), x);                                   \
  }                                                                                                                        \
  /* Exact on whole numbers. Results under the least normal number are 0. */                                               \
  TIR_INLINE V V##_exp2(V x) {                                                                                             \
    const f32 factors[] = {0x1.5bd978p-10, 0x1.3ce8b2p-7, 0x1.c6b6dap-5, 0x1.ebf9c2p-3, 0x1.62e42ap-1, 1};                 \
    const V shifted = x + 0x1.8p23f;                                                                                       \
    const M scaled = (M)V##_horner(x - (shifted - 0x1.8p23f), 6, factors) + (M)shifted * 0x800000;                         \
    return V##_select((M)(x < 128), (V)(scaled & (M)(x >= -126)), x + __builtin_inff());                                   \
  }                                                                                                                        \
  /* x = 2^n (1 + r), where 1 + r is between the roots of 1/2 and 2. */                                                    \
  TIR_INLINE V V##_log(V x) {                                                                                              \
    const f32 factors[] = {0x1.660338p-4, -0x1.251124p-3, 0x1.317ee4p-3, -0x1.535aaap-3,                                   \
                           0x1.98d33p-3, -0x1.0004aep-2, 0x1.5556f2p-2, -0x1.fffffap-2};                                   \
    const M is_tiny = (M)(x < 0x1p-126f), bits = (M)V##_select(is_tiny, x * 0x1p23f, x) - 0x3f3504f3;                      \
    const V n = __builtin_convertvector((bits >> 23) - (is_tiny & 23), V), r = (V)((bits & 0x7fffff) + 0x3f3504f3) - 1;    \
    const V small = V##_fma(V##_horner(r, 8, factors), r * r, n * 0x1.0bfbe8p-15f);                                        \
    const V finite = V##_fma_by(n, 0x1.62ep-1f, small + r);                                                                \
    const V other = V##_select((M)(x == 0), V##_splat(-__builtin_inff()), (V)((M)x | (M)(x < 0))); /* all ones is a NaN */ \
    return V##_select((M)(x > 0) & (M)(x < __builtin_inff()), finite, other);                                              \
  }                                                                                                                        \
  /* With no errno to set, compilers make one instruction of the loop. */                                                  \
  TIR_INLINE V V##_sqrt(V x) {                                                                                             \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) x[lane] = __builtin_sqrtf(x[lane]);                                    \
    return x;                                                                                                              \
  }                                                                                                                        \
  TIR_INLINE V V##_rsqrt(V x) { return 1 / V##_sqrt(x); }
