/* Support for generated kernels, in GNU C. It includes nothing, so it builds fast and takes no names from users. */
#pragma once

#define TIR_INLINE static inline __attribute__((always_inline, unused))
#define TIR_PRAGMA(text) _Pragma(#text)
#define TIR_UNROLL TIR_PRAGMA(GCC unroll 64)
#define TIR_MATH(name) __builtin_##name

#include "scalars.h"
#include "vector_fma.h"
#include "vector_masks.h"
#include "vector_math.h"

TIR_INLINE int tir_check(i64 index, i64 extent, int code, int* fault) {
  if (__builtin_expect(index >= 0 && index < extent, 1)) return 1;
  __atomic_store_n(fault, code, __ATOMIC_RELAXED);
  return 0;
}
#define tir_is_sound(fault) (!__atomic_load_n(fault, __ATOMIC_RELAXED))

/* The element may lie outside the array, where C has no pointers. */
#define tir_prefetch(array, index) __builtin_prefetch((const void*)((u64)(array) + (index) * sizeof *(array)))

/* Sizes of scratch memory are doubles, which cannot overflow. Each temporary starts at a cache line. */
TIR_INLINE f64 tir_lines(f64 bytes) { return bytes < 0x1p52 ? (f64)(((i64)bytes + 63) & ~63) : bytes; }

/* Vectors. V is N lanes of T; M is N lanes of the signed integer I of the same width, each 0 or -1. */

#define TIR_TYPE(T, N) typedef T T##x##N __attribute__((vector_size(sizeof(T) * N)));

/* `a > b ? a : b` or `a < b ? a : b` on floats in one instruction, which GCC does not find. Returns 0 if the machine has none. */
#define TIR_CHOSEN(BYTES, greater, lesser)                                    \
  if (bytes == BYTES) {                                                       \
    typedef f32 F __attribute__((vector_size(BYTES), aligned(4), may_alias)); \
    *(F*)a = is_greater ? greater(*(F*)a, *(const F*)b) : lesser(*(F*)a, *(const F*)b); \
    return 1;                                                                 \
  }
TIR_INLINE int tir_chosen(int is_greater, int bytes, void* a, const void* b) {
#if defined(__AVX__)
  TIR_CHOSEN(32, __builtin_ia32_maxps256, __builtin_ia32_minps256)
#endif
  (void)is_greater, (void)bytes, (void)a, (void)b;
  return 0;
}

#define TIR_VECTOR(T, I, N) TIR_VECTOR_(T, I, N, T##x##N, I##x##N)
#define TIR_VECTOR_(T, I, N, V, M)                                                                      \
  typedef T V##_unaligned __attribute__((vector_size(sizeof(T) * N), aligned(sizeof(T))));              \
  TIR_INLINE V V##_load(const T* from) { return *(const V##_unaligned*)from; }                          \
  TIR_INLINE void V##_store(T* to, V value) { *(V##_unaligned*)to = value; }                            \
  TIR_INLINE V V##_splat(T value) { return value - (V){0}; } /* unlike +, this keeps -0.0 */            \
  TIR_INLINE V V##_select(M mask, V a, V b) { return (V)(((M)a & mask) | ((M)b & ~mask)); }             \
  TIR_INLINE V V##_extreme(int is_greater, V a, V b) {                                                  \
    const M is_nan = (M)(a != a); /* as a float, a mask is a NaN */                                     \
    if (sizeof(T) == 4 && (T)0.5 != 0 && tir_chosen(is_greater, sizeof(V), &a, &b)) return (V)((M)a | is_nan); \
    return V##_select(is_nan | (M)(is_greater ? a > b : a < b), a, b);                                  \
  }                                                                                                     \
  TIR_INLINE V V##_maximum(V a, V b) { return V##_extreme(1, a, b); }                                   \
  TIR_INLINE V V##_minimum(V a, V b) { return V##_extreme(0, a, b); }                                   \
  TIR_INLINE V V##_lanes(void) {                                                                        \
    V lanes = {0};                                                                                      \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) lanes[lane] = (T)lane;                              \
    return lanes;                                                                                       \
  }                                                                                                     \
  TIR_INLINE V V##_load_if(const T* from, M mask) {                                                     \
    V value = {0};                                                                                      \
    if (tir_masked(0, sizeof(T), sizeof(V), (void*)from, &value, &mask)) return value;                  \
    for (int lane = 0; lane < N; ++lane) {                                                              \
      tir_stay_scalar();                                                                                \
      value[lane] = mask[lane] ? from[lane] : 0;                                                        \
    }                                                                                                   \
    return value;                                                                                       \
  }                                                                                                     \
  TIR_INLINE void V##_store_if(T* to, V value, M mask) {                                                \
    if (tir_masked(1, sizeof(T), sizeof(V), to, &value, &mask)) return;                                 \
    for (int lane = 0; lane < N; ++lane) {                                                              \
      tir_stay_scalar();                                                                                \
      if (mask[lane]) to[lane] = value[lane];                                                           \
    }                                                                                                   \
  }                                                                                                     \
  /* The lanes before `count`, which may be any number. */                                              \
  TIR_INLINE V V##_below(i64 count) { return (V)(V##_lanes() < (T)tir_min(tir_max(count, 0), N)); }     \
  /* For a constant `count`, as a masked store is slow on some CPUs. memcpy would take `value` out of its register. */ \
  TIR_INLINE void V##_store_first(T* to, V value, int count) {                                          \
    typedef T Part __attribute__((vector_size(16), aligned(sizeof(T))));                                \
    const int size = 16 / sizeof(T), whole = count / size * size;                                       \
    TIR_UNROLL for (int start = 0; start < whole; start += size) {                                      \
      Part part = {0};                                                                                  \
      TIR_UNROLL for (int lane = 0; lane < size; ++lane) part[lane] = value[(start + lane) % N];        \
      *(Part*)(to + start) = part;                                                                      \
    }                                                                                                   \
    TIR_UNROLL for (int lane = whole; lane < count; ++lane) to[lane] = value[lane];                     \
  }                                                                                                     \
  TIR_INLINE int V##_any(V mask) {                                                                      \
    const V none = {0};                                                                                 \
    return __builtin_memcmp(&mask, &none, sizeof(V)) != 0;                                              \
  }                                                                                                     \
  /* Each lane swapped with the one `distance`, a power of two, away: a step of a reduction's tree. */  \
  TIR_INLINE V V##_swap(V value, int distance) {                                                        \
    V swapped = value;                                                                                  \
    TIR_UNROLL for (int lane = 0; lane < N; ++lane) swapped[lane] = value[lane ^ distance];             \
    return swapped;                                                                                     \
  }

/* 16-bit floats, rounded to the nearest and to even. Scalars use the vector of one lane. */

#define TIR_HALVES(N) TIR_HALVES_(N, f32x##N, i32x##N, u16x##N)
#define TIR_HALVES_(N, F, I, H)                                                                           \
  TIR_INLINE F bf16x##N##_widen(H half) { return (F)(__builtin_convertvector(half, I) * 0x10000); }       \
  TIR_INLINE H bf16x##N##_narrow(F value) {                                                               \
    const I bits = (I)value, rounded = bits + 0x7fff + ((bits >> 16) & 1);                                \
    return __builtin_convertvector(I##_select((I)(value != value), bits | 0x400000, rounded) >> 16, H);   \
  }                                                                                                       \
  TIR_INLINE F f16x##N##_widen(H half) {                                                                  \
    const I bits = __builtin_convertvector(half, I), size = bits & 0x7fff;                                \
    const I normal = (size << 13) + ((127 - 15) << 23), tiny = (I)(__builtin_convertvector(size, F) * 0x1p-24f); \
    return (F)(I##_select(size < 0x400, tiny, normal) | ((size >= 0x7c00) & 0x7f800000) | (bits & 0x8000) * 0x10000); \
  }                                                                                                       \
  TIR_INLINE H f16x##N##_narrow(F value) {                                                                \
    const I size = (I)value & 0x7fffffff, sign = ((I)value >> 16) & 0x8000;                               \
    const I normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;                      \
    const I tiny = (I)((F)size + 0.5f) & 0x7ff; /* the addition rounds to a multiple of 2^-24 */          \
    const I finite = I##_select(size < (127 - 14) << 23, tiny, I##_minimum(normal, I##_splat(0x7c00)));   \
    return __builtin_convertvector(I##_select(size > 0x7f800000, I##_splat(0x7e00), finite) | sign, H);   \
  }

#define TIR_HALF(T)                                                                       \
  TIR_INLINE f32 T##_widen(T half) { return T##x1_widen((u16x1){half})[0]; }              \
  TIR_INLINE T T##_narrow(f32 value) { return T##x1_narrow((f32x1){value})[0]; }

/* Threads */

#ifdef _OPENMP
#ifdef __cplusplus
extern "C" {
#endif
int omp_get_max_threads(void), omp_get_thread_num(void), pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
void omp_set_num_threads(int);
#ifdef __cplusplus
}
#endif

/* Chunks small enough to even out the threads' loads, and large enough that taking one costs little. */
TIR_INLINE i64 tir_chunk(i64 iterations) { return tir_max(iterations / (16 * omp_get_max_threads()), 1); }

/* A forked child has none of its parent's threads, and GNU's runtime would wait for them forever. */
static void tir_go_serial(void) { omp_set_num_threads(1); }
__attribute__((constructor)) static void tir_watch_forks(void) { pthread_atfork(0, 0, tir_go_serial); }
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif
