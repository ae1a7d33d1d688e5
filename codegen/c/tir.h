/* Support for generated kernels, in GNU C.
 *
 * It includes no system header, so it builds fast and takes no names from users. What depends on a
 * vector's type and length is a macro, which a kernel expands for just the vectors that it has. */
#pragma once

#define TIR_INLINE static inline __attribute__((always_inline, unused))
#define TIR_PRAGMA(text) _Pragma(#text)
#define TIR_UNROLL TIR_PRAGMA(GCC unroll 64)
#define TIR_MATH(name) __builtin_##name
#ifdef __has_builtin
#define TIR_HAS_BUILTIN(name) __has_builtin(name)
#else
#define TIR_HAS_BUILTIN(name) 0
#endif

#include "scalars.h"
#include "vector_masks.h"
#include "vector_extremes.h"
#include "vectors.h"
#include "vector_conversions.h"
#include "vector_division.h"
#include "vector_gathers.h"
#include "vector_shuffles.h"
#include "halves.h"
#include "vector_fma.h"
#include "vector_math.h"
#include "dots.h"

/* Whether an index is in bounds. If it is not, the call will end with this code. The first failure
 * counts, as later ones may come from the work that was skipped for it. */
TIR_INLINE int tir_check(i64 index, i64 extent, int code, int* fault) {
  if (__builtin_expect(index >= 0 && index < extent, 1)) return 1;
  if (!__atomic_load_n(fault, __ATOMIC_RELAXED)) __atomic_store_n(fault, code, __ATOMIC_RELAXED);
  return 0;
}
#define tir_is_sound(fault) (!__atomic_load_n(fault, __ATOMIC_RELAXED))

/* The element may lie outside the array, where C has no pointers. */
#define tir_prefetch(array, index) \
  __builtin_prefetch((const void*)((u64)(array) + (index) * sizeof *(array)))

/* Sizes of scratch memory are doubles, which cannot overflow. Each temporary starts at a cache
 * line. */
TIR_INLINE f64 tir_lines(f64 bytes) {
  return bytes < 0x1p52 ? (f64)(((i64)bytes + 63) & ~63) : bytes;
}

/* Threads */

#ifdef _OPENMP
#ifdef __cplusplus
extern "C" {
#endif
int omp_get_max_threads(void);
int omp_get_thread_num(void);
void omp_set_num_threads(int);
int pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
#ifdef __cplusplus
}
#endif

/* Chunks are small enough to even out the threads' loads, and large enough to be worth taking. */
TIR_INLINE i64 tir_chunk(i64 iterations) {
  return tir_max(iterations / (16 * omp_get_max_threads()), 1);
}

/* A forked child has none of its parent's threads, and GNU's runtime would wait for them. */
static void tir_go_serial(void) { omp_set_num_threads(1); }
__attribute__((constructor)) static void tir_watch_forks(void) {
  pthread_atfork(0, 0, tir_go_serial);
}
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif
