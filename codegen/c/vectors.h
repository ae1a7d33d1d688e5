/* Vectors and their basic operations.
 *
 * In these macros V is N lanes of T, and is named as f32x8 is. M is its mask: N lanes of the signed
 * integer I of the same width, each 0 or -1. */
#pragma once

#define TIR_TYPE(T, N) typedef T T##x##N __attribute__((vector_size(sizeof(T) * N)));

#define TIR_VECTOR(T, I, N)            \
  TIR_LANES(T, N, T##x##N, I##x##N)    \
  TIR_EXTREMES(T, T##x##N, I##x##N)    \
  TIR_ACCESSES(T, N, T##x##N, I##x##N)

#define TIR_LANES(T, N, V, M)                                                                      \
  typedef M V##_mask;                                                                              \
  /* Unlike an addition, the subtraction keeps -0.0. */                                            \
  TIR_INLINE V V##_splat(T value) { return value - (V){0}; }                                       \
  TIR_INLINE V V##_select(M mask, V a, V b) { return (V)(((M)a & mask) | ((M)b & ~mask)); }        \
  /* 0, 1, 2 and so on. */                                                                         \
  TIR_INLINE V V##_lanes(void) {                                                                   \
    V lanes = {0};                                                                                 \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) lanes[lane] = (T)lane;                         \
    return lanes;                                                                                  \
  }                                                                                                \
  /* The mask of the lanes before `count`, which may be any number. */                             \
  TIR_INLINE V V##_below(i64 count) {                                                              \
    return (V)(V##_lanes() < (T)tir_min(tir_max(count, 0), N));                                    \
  }                                                                                                \
  TIR_INLINE int V##_any(V mask) { return tir_any(sizeof(V), &mask); }

#define TIR_ACCESSES(T, N, V, M)                                                                 \
  typedef T V##_unaligned __attribute__((vector_size(sizeof(T) * N), aligned(sizeof(T))));       \
  TIR_INLINE V V##_load(const T* from) { return *(const V##_unaligned*)from; }                   \
  TIR_INLINE void V##_store(T* to, V value) { *(V##_unaligned*)to = value; }                     \
  /* The lanes outside the mask are 0. */                                                        \
  TIR_INLINE V V##_load_if(const T* from, M mask) {                                              \
    V value = {0};                                                                               \
    if (tir_masked(0, sizeof(T), sizeof(V), (void*)from, &value, &mask)) return value;           \
    for (int lane = 0; lane < N; ++lane) {                                                       \
      tir_stay_scalar();                                                                         \
      value[lane] = mask[lane] ? from[lane] : 0;                                                 \
    }                                                                                            \
    return value;                                                                                \
  }                                                                                              \
  TIR_INLINE void V##_store_if(T* to, V value, M mask) {                                         \
    if (tir_masked(1, sizeof(T), sizeof(V), to, &value, &mask)) return;                          \
    for (int lane = 0; lane < N; ++lane) {                                                       \
      tir_stay_scalar();                                                                         \
      if (mask[lane]) to[lane] = value[lane];                                                    \
    }                                                                                            \
  }                                                                                              \
  /* For a constant `count`. A masked store is slow on some CPUs, and memcpy would take `value`  \
   * out of its register. */                                                                     \
  TIR_INLINE void V##_store_first(T* to, V value, int count) {                                   \
    typedef T Part __attribute__((vector_size(16), aligned(sizeof(T))));                         \
    const int size = 16 / sizeof(T), whole = count / size * size;                                \
    TIR_UNROLL for (int start = 0; start < whole; start += size) {                               \
      Part part = {0};                                                                           \
      TIR_UNROLL for (int lane = 0; lane < size; ++lane) part[lane] = value[(start + lane) % N]; \
      *(Part*)(to + start) = part;                                                               \
    }                                                                                            \
    TIR_UNROLL for (int lane = whole; lane < count; ++lane) to[lane] = value[lane];              \
  }

/* From the floats V to the signed integers W, with no branch. Each lane gets what `i32_from_float`
 * and its like give. */
#define TIR_TRUNCATION(T, I, N) TIR_TRUNCATION_(T, I, T##x##N, T##x##N##_mask, I##x##N)
#define TIR_TRUNCATION_(T, I, V, M, W)                                                     \
  TIR_INLINE W V##_to_##I(V x) {                                                           \
    const T limit = (T)(1ull << (8 * sizeof(I) - 1));                                      \
    const V inside = V##_select((M)((x >= -limit) & (x < limit)), x, V##_splat(-limit));   \
    return __builtin_convertvector(inside, W);                                             \
  }                                                                                        \
  /* The bits of the unsigned integer. Those of its upper half are a negative number's. */ \
  TIR_INLINE W V##_to_unsigned_##I(V x) {                                                  \
    const T limit = (T)(1ull << (8 * sizeof(I) - 1));                                      \
    return V##_to_##I(V##_select((M)((x >= limit) & (x < 2 * limit)), x - 2 * limit, x));  \
  }

/* Each lane gets what `f32_odd` gives. */
#define TIR_ODD(N) TIR_ODD_(f32x##N, i32x##N, f64x##N)
#define TIR_ODD_(V, M, D)                                                      \
  TIR_INLINE V V##_odd(D exact) {                                              \
    const V near = __builtin_convertvector(exact, V);                          \
    const D back = __builtin_convertvector(near, D);                           \
    const M is_above = __builtin_convertvector(back > exact, M);               \
    const M is_below = __builtin_convertvector(back < exact, M);               \
    const M is_negative = (M)near >> 31;                                       \
    const M is_too_far = (is_above & ~is_negative) | (is_below & is_negative); \
    return (V)(((M)near + is_too_far) | ((is_above | is_below) & 1));          \
  }
