/* Floats of 16 bits. `widen` gives the f32 that their bits stand for, and `narrow` the bits of the
 * nearest one to an f32, with ties to even.
 *
 * In the macros, F, I and H are vectors of f32, i32 and u16. */
#pragma once

/* bf16 is the upper half of an f32. A NaN gets its quiet bit, so that it stays one. */

TIR_INLINE f32 bf16_widen(bf16 half) { return f32_from_bits((u32)half << 16); }
TIR_INLINE bf16 bf16_narrow(f32 value) {
  const u32 bits = f32_bits(value), rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return (value != value ? bits | 0x400000 : rounded) >> 16;
}

#define TIR_CONVERSIONS_bf16(N) TIR_BF16(bf16x##N, f32x##N, i32x##N, u16x##N)
#define TIR_BF16(V, F, I, H)                                                                 \
  TIR_INLINE F V##_widen(H half) { return (F)(__builtin_convertvector(half, I) * 0x10000); } \
  TIR_INLINE H V##_narrow(F value) {                                                         \
    const I bits = (I)value, rounded = bits + 0x7fff + ((bits >> 16) & 1);                   \
    const I chosen = I##_select((I)(value != value), bits | 0x400000, rounded);              \
    return __builtin_convertvector(chosen >> 16, H);                                         \
  }

#if defined(__F16C__) && TIR_HAS_BUILTIN(__builtin_ia32_vcvtph2ps)

/* f16, by the machine's instructions. The 0 that some take selects rounding to the nearest. */

typedef short tir_halves __attribute__((vector_size(16)));
typedef f32 tir_singles __attribute__((vector_size(16)));

TIR_INLINE f32 f16_widen(f16 half) {
#ifdef __clang__ /* for AVX-512, version 14 takes the wrong lanes if it vectorizes strided halves */
  __asm__("" : "+r"(half));
#endif
  return __builtin_ia32_vcvtph2ps((tir_halves){(short)half})[0];
}
TIR_INLINE f16 f16_narrow(f32 value) {
  return __builtin_ia32_vcvtps2ph((tir_singles){value}, 0)[0];
}

/* Converts a vector in parts of LANES, if it has as many. */
#define TIR_CONVERTED(LANES, widened, narrowed)                                     \
  if (lanes >= LANES) {                                                             \
    typedef short H __attribute__((vector_size(2 * LANES), aligned(2), may_alias)); \
    typedef f32 F __attribute__((vector_size(4 * LANES), aligned(4), may_alias));   \
    TIR_UNROLL for (int part = 0; part < lanes / LANES; ++part) {                   \
      H* const half = (H*)halves + part;                                            \
      F* const single = (F*)singles + part;                                         \
      if (is_widening) *single = widened;                                           \
      else *half = narrowed;                                                        \
    }                                                                               \
    return;                                                                         \
  }
TIR_INLINE void tir_convert_f16(int is_widening, int lanes, void* halves, void* singles) {
#if defined(__AVX512F__) /* with every lane, and the current handling of exceptions */
  TIR_CONVERTED(16, __builtin_ia32_vcvtph2ps512_mask(*half, (F){0}, -1, 4),
                __builtin_ia32_vcvtps2ph512_mask(*single, 0, (H){0}, -1))
#endif
  TIR_CONVERTED(8, __builtin_ia32_vcvtph2ps256(*half), __builtin_ia32_vcvtps2ph256(*single, 0))
  tir_halves half = {0};
  tir_singles single = {0};
  if (is_widening) {
    __builtin_memcpy(&half, halves, 2 * lanes);
    single = __builtin_ia32_vcvtph2ps(half);
    __builtin_memcpy(singles, &single, 4 * lanes);
  } else {
    __builtin_memcpy(&single, singles, 4 * lanes);
    half = __builtin_ia32_vcvtps2ph(single, 0);
    __builtin_memcpy(halves, &half, 2 * lanes);
  }
}

#define TIR_F16(N, V, F, I, H)            \
  TIR_INLINE F V##_widen(H half) {        \
    F value = {0};                        \
    tir_convert_f16(1, N, &half, &value); \
    return value;                         \
  }                                       \
  TIR_INLINE H V##_narrow(F value) {      \
    H half = {0};                         \
    tir_convert_f16(0, N, &half, &value); \
    return half;                          \
  }

#else

/* f16, by arithmetic. Its exponent has the bias 15, where that of an f32 has 127, and its
 * significand has 13 bits fewer. Its denormals are the multiples of 2^-24, to which the addition of
 * 0.5 rounds an f32. */

#define TIR_REBIAS ((127 - 15) << 23)
#define TIR_LEAST_NORMAL ((127 - 14) << 23)

TIR_INLINE f32 f16_widen(f16 half) {
  const u32 size = half & 0x7fff, sign = (u32)(half & 0x8000) << 16;
  const u32 finite = size < 0x400 ? f32_bits((f32)size * 0x1p-24f) : (size << 13) + TIR_REBIAS;
  return f32_from_bits(finite | (size >= 0x7c00 ? 0x7f800000 : 0) | sign);
}
TIR_INLINE f16 f16_narrow(f32 value) {
  const u32 size = f32_bits(value) & 0x7fffffff, sign = (f32_bits(value) >> 16) & 0x8000;
  const u32 normal = (size - TIR_REBIAS + 0xfff + ((size >> 13) & 1)) >> 13;
  const u32 tiny = f32_bits(f32_from_bits(size) + 0.5f) & 0x7ff;
  const u32 finite = size < TIR_LEAST_NORMAL ? tiny : normal < 0x7c00 ? normal : 0x7c00;
  return (size > 0x7f800000 ? 0x7e00 : finite) | sign;
}

#define TIR_F16(N, V, F, I, H)                                                  \
  TIR_INLINE F V##_widen(H half) {                                              \
    const I bits = __builtin_convertvector(half, I);                            \
    const I size = bits & 0x7fff, sign = (bits & 0x8000) * 0x10000;             \
    const I tiny = (I)(__builtin_convertvector(size, F) * 0x1p-24f);            \
    const I finite = I##_select(size < 0x400, tiny, (size << 13) + TIR_REBIAS); \
    return (F)(finite | ((size >= 0x7c00) & 0x7f800000) | sign);                \
  }                                                                             \
  TIR_INLINE H V##_narrow(F value) {                                            \
    const I size = (I)value & 0x7fffffff, sign = ((I)value >> 16) & 0x8000;     \
    const I normal = (size - TIR_REBIAS + 0xfff + ((size >> 13) & 1)) >> 13;    \
    const I tiny = (I)((F)size + 0.5f) & 0x7ff;                                 \
    const I capped = I##_minimum(normal, I##_splat(0x7c00));                    \
    const I finite = I##_select(size < TIR_LEAST_NORMAL, tiny, capped);         \
    const I chosen = I##_select(size > 0x7f800000, I##_splat(0x7e00), finite);  \
    return __builtin_convertvector(chosen | sign, H);                           \
  }

#endif

#define TIR_CONVERSIONS_f16(N) TIR_F16(N, f16x##N, f32x##N, i32x##N, u16x##N)
