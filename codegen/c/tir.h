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
#include "threads.h"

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
