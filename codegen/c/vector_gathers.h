/* Loads from places that a vector of i32 gives. */
#pragma once

/* One instruction, which takes the elements as lanes of T and the mask as lanes of I. */
#define TIR_GATHERED(T, I, BYTES, instruction, chosen)                                             \
  if (lane_bytes == sizeof(T) && bytes == BYTES) {                                                 \
    typedef T F __attribute__((vector_size(BYTES), aligned(1), may_alias));                        \
    typedef I M __attribute__((vector_size(BYTES), aligned(1), may_alias));                        \
    typedef i32 Places __attribute__((vector_size(BYTES / sizeof(T) * 4), aligned(1), may_alias)); \
    const M m = *(const M*)mask;                                                                   \
    *(F*)to = instruction((F){0}, (const T*)from, *(const Places*)places, chosen, sizeof(T));      \
    return 1;                                                                                      \
  }

/* Returns 0 if the machine has no instruction for these sizes. */
TIR_INLINE int tir_gathered(int lane_bytes, int bytes, const void* from, const void* places,
                            const void* mask, void* to) {
#if defined(__AVX512DQ__)
  TIR_GATHERED(f32, i32, 64, __builtin_ia32_gathersiv16sf, __builtin_ia32_cvtd2mask512(m))
  TIR_GATHERED(f64, i64, 64, __builtin_ia32_gathersiv8df, __builtin_ia32_cvtq2mask512(m))
#endif
#if defined(__AVX2__) && defined(__clang__)
  TIR_GATHERED(f32, i32, 32, __builtin_ia32_gatherd_ps256, (F)m)
  TIR_GATHERED(f64, i64, 32, __builtin_ia32_gatherd_pd256, (F)m)
#elif defined(__AVX2__)
  TIR_GATHERED(f32, i32, 32, __builtin_ia32_gathersiv8sf, (F)m)
  TIR_GATHERED(f64, i64, 32, __builtin_ia32_gathersiv4df, (F)m)
#endif
  (void)lane_bytes, (void)bytes, (void)from, (void)places, (void)mask, (void)to;
  return 0;
}

/* The lanes outside the mask are 0, and their places may be anything. */
#define TIR_GATHER(T, N) TIR_GATHER_(T, N, T##x##N)
#define TIR_GATHER_(T, N, V)                                                            \
  TIR_INLINE V V##_gather(const T* from, i32x##N places, V##_mask mask) {               \
    V value = {0};                                                                      \
    if (tir_gathered(sizeof(T), sizeof(V), from, &places, &mask, &value)) return value; \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) {                                   \
      tir_stay_scalar();                                                                \
      if (mask[lane]) value[lane] = from[places[lane]];                                 \
    }                                                                                   \
    return value;                                                                       \
  }
