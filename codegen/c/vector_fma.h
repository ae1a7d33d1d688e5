/* Fused multiply-adds on vectors. Each lane gets just what f32_fma or f64_fma would give. */
#pragma once

#if !defined(TIR_HAS_FMA)
#define tir_fused(...) 0
#define TIR_VECTOR_FMA(T, N, V) \
  TIR_INLINE V V##_fma(V a, V b, V c) { return tir_rounded(a * b) + c; }

#elif TIR_HAS_BUILTIN(__builtin_elementwise_fma) /* newer versions of Clang */
#define tir_fused(...) 0
#define TIR_VECTOR_FMA(T, N, V) \
  TIR_INLINE V V##_fma(V a, V b, V c) { return __builtin_elementwise_fma(a, b, c); }

#else
/* `c += a * b`, or `-=`, on a vector of `bytes`, with one instruction for each register. Returns 0
 * if the machine has none that fits. */
#define TIR_FUSED(T, BYTES, instruction)                                            \
  if (lane_bytes == sizeof(T) && bytes >= BYTES) {                                  \
    typedef T F __attribute__((vector_size(BYTES), aligned(sizeof(T)), may_alias)); \
    TIR_UNROLL for (int part = 0; part < bytes / BYTES; ++part) {                   \
      const F x = ((const F*)a)[part], y = ((const F*)b)[part], z = ((F*)c)[part];  \
      ((F*)c)[part] = instruction;                                                  \
    }                                                                               \
    return 1;                                                                       \
  }
TIR_INLINE int tir_fused(int lane_bytes, int bytes, int subtracts, const void* a, const void* b,
                         void* c) {
  if (subtracts) {
#if defined(__AVX512F__) && !defined(__clang__)
    TIR_FUSED(f32, 64, __builtin_ia32_vfnmaddps512_mask(x, y, z, -1, 4))
    TIR_FUSED(f64, 64, __builtin_ia32_vfnmaddpd512_mask(x, y, z, -1, 4))
#endif
#if defined(__FMA__) && !defined(__clang__)
    TIR_FUSED(f32, 32, __builtin_ia32_vfnmaddps256(x, y, z))
    TIR_FUSED(f64, 32, __builtin_ia32_vfnmaddpd256(x, y, z))
#endif
    return 0;
  }
#if defined(__AVX512F__) /* with every lane, and the current rounding mode */
  TIR_FUSED(f32, 64, __builtin_ia32_vfmaddps512_mask(x, y, z, -1, 4))
  TIR_FUSED(f64, 64, __builtin_ia32_vfmaddpd512_mask(x, y, z, -1, 4))
#endif
#if defined(__FMA__)
  TIR_FUSED(f32, 32, __builtin_ia32_vfmaddps256(x, y, z))
  TIR_FUSED(f64, 32, __builtin_ia32_vfmaddpd256(x, y, z))
  TIR_FUSED(f32, 16, __builtin_ia32_vfmaddps(x, y, z))
  TIR_FUSED(f64, 16, __builtin_ia32_vfmaddpd(x, y, z))
#endif
#if defined(__aarch64__) && defined(__clang__) /* it takes bytes, and a code for their type */
  typedef i8 Bytes __attribute__((vector_size(16)));
  TIR_FUSED(f32, 16, (F)__builtin_neon_vfmaq_v((Bytes)z, (Bytes)x, (Bytes)y, 41))
  TIR_FUSED(f64, 16, (F)__builtin_neon_vfmaq_v((Bytes)z, (Bytes)x, (Bytes)y, 42))
#endif
  (void)lane_bytes, (void)bytes, (void)a, (void)b, (void)c;
  return 0;
}

/* On other machines, GCC makes one instruction of the loop over the lanes. */
#define TIR_VECTOR_FMA(T, N, V)                                \
  TIR_INLINE V V##_fma(V a, V b, V c) {                        \
    if (tir_fused(sizeof(T), sizeof(V), 0, &a, &b, &c)) return c; \
    V sum = {0};                                               \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane)            \
      sum[lane] = T##_fma(a[lane], b[lane], c[lane]);          \
    return sum;                                                \
  }
#endif

#define TIR_FUSING(T, N) TIR_FUSING_(T, N, T##x##N)
#define TIR_FUSING_(T, N, V)                                                                 \
  TIR_VECTOR_FMA(T, N, V)                                                                    \
  TIR_INLINE V V##_fma_by(V a, T b, V c) { return V##_fma(a, V##_splat(b), c); }             \
  /* Given `fma(-a, b, c)`, GCC would negate a broadcast value before it broadcasts it. */   \
  TIR_INLINE V V##_fnma(V a, V b, V c) {                                                     \
    return tir_fused(sizeof(T), sizeof(V), 1, &a, &b, &c) ? c : V##_fma(-a, b, c);           \
  }                                                                                          \
  TIR_INLINE V V##_plus_square(V c, V a) { return V##_fma(a, a, c); }                        \
  TIR_INLINE V V##_minus_square(V c, V a) { return V##_fma(-a, a, c); }                      \
  /* A polynomial, whose factors start at the highest power. */                              \
  TIR_INLINE V V##_horner(V x, int count, const T* factors) {                                \
    V sum = V##_splat(factors[0]);                                                           \
    TIR_UNROLL for (int k = 1; k < count; ++k) sum = V##_fma(sum, x, V##_splat(factors[k])); \
    return sum;                                                                              \
  }
