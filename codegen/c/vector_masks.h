/* Loads and stores of some of a vector's lanes. The others may lie outside the buffer, and must not
 * be touched. */
#pragma once

/* Keeps GCC from vectorizing the loop that calls it. For AVX-512, GCC makes masked loads of a
 * loop's conditional ones. If the mask then turns out constant, GCC 12.2 and 13.1 take such a load
 * for a blend, which reads the whole vector. */
#if defined(__AVX512F__) && !defined(__clang__) && __GNUC__ < 14
#define TIR_MASKS_BY_HAND
#define tir_stay_scalar() __asm__ volatile("" : :)
#else
#define tir_stay_scalar() (void)0
#endif

/* The same on every CPU, for two kinds of loop in which GCC 12.2 leaves the buffer. If one reads
 * some columns of each row, from the last row to the first, GCC loads a whole row's length from the
 * first column. And where it makes a gather, it may take the mask of a comparison for the index
 * that is 0 or 1. It is not known which later version has stopped. */
#ifndef __clang__
#define tir_stay_inside() __asm__ volatile("" : :)
#else
#define tir_stay_inside() (void)0
#endif

/* The same for Clang. Before version 18 it may move strided loads above a store of the same
 * iteration that they depend on (LLVM's issue 63602). */
#if defined(__clang__) && __clang_major__ < 18
#define tir_keep_order() __asm__ volatile("" : :)
#else
#define tir_keep_order() (void)0
#endif

/* Whether any lane of a mask is set. */
TIR_INLINE int tir_any(int bytes, const void* mask) {
#if defined(__AVX512BW__)
  typedef char Bytes __attribute__((vector_size(64), aligned(1), may_alias));
  if (bytes == 64) return __builtin_ia32_cvtb2mask512(*(const Bytes*)mask) != 0;
#endif
#if defined(__AVX2__)
  typedef char Half __attribute__((vector_size(32), aligned(1), may_alias));
  if (bytes == 32) return __builtin_ia32_pmovmskb256(*(const Half*)mask) != 0;
#endif
  u64 joined = 0;
  TIR_UNROLL for (int at = 0; at < bytes; at += 8) {
    u64 word = 0;
    __builtin_memcpy(&word, (const char*)mask + at, bytes < 8 ? bytes : 8);
    joined |= word;
  }
  return joined != 0;
}

/* One instruction, which takes the vector as lanes of T and the mask as lanes of I. Those must be
 * no wider than the vector's own. */
#define TIR_MASKED(T, I, BYTES, load, store)                                \
  if (bytes == BYTES && lane_bytes >= (int)sizeof(T)) {                     \
    typedef T F __attribute__((vector_size(BYTES), aligned(1), may_alias)); \
    typedef I M __attribute__((vector_size(BYTES), aligned(1), may_alias)); \
    typedef T P __attribute__((vector_size(BYTES), unused));                \
    const M m = *(const M*)mask;                                            \
    if (is_store) store;                                                    \
    else *(F*)vector = load;                                                \
    return 1;                                                               \
  }
#define TIR_MASKED_BYTES(BITS)                                                          \
  TIR_MASKED(char, char, BITS / 8,                                                      \
             __builtin_ia32_loaddquqi##BITS##_mask((const char*)memory, (F){0},         \
                                                   __builtin_ia32_cvtb2mask##BITS(m)),  \
             __builtin_ia32_storedquqi##BITS##_mask((char*)memory, *(F*)vector,         \
                                                    __builtin_ia32_cvtb2mask##BITS(m)))

/* Returns 0 if the machine has no instruction for these sizes. */
TIR_INLINE int tir_masked(int is_store, int lane_bytes, int bytes, void* memory, void* vector,
                          const void* mask) {
#if defined(__AVX__) && !defined(__AVX512F__)
  /* AMD's masked store takes dozens of cycles, even if it stores all lanes or none. */
  typedef f32 Signs __attribute__((vector_size(32), aligned(1), may_alias));
  if (is_store && bytes == 32 && lane_bytes >= 4) {
    const int chosen = __builtin_ia32_movmskps256(*(const Signs*)mask);
    if (chosen == 0xff) __builtin_memcpy(memory, vector, 32);
    if (chosen == 0xff || chosen == 0) return 1;
  }
#endif
#if defined(__AVX__)
  TIR_MASKED(f32, i32, 16, __builtin_ia32_maskloadps((const P*)memory, m),
             __builtin_ia32_maskstoreps((P*)memory, m, *(F*)vector))
  TIR_MASKED(f32, i32, 32, __builtin_ia32_maskloadps256((const P*)memory, m),
             __builtin_ia32_maskstoreps256((P*)memory, m, *(F*)vector))
#endif
#if defined(__AVX512DQ__)
  TIR_MASKED(
      f32, i32, 64,
      __builtin_ia32_loadups512_mask((const f32*)memory, (F){0}, __builtin_ia32_cvtd2mask512(m)),
      __builtin_ia32_storeups512_mask((f32*)memory, *(F*)vector, __builtin_ia32_cvtd2mask512(m)))
#endif
#if defined(TIR_MASKS_BY_HAND) && defined(__AVX512BW__) && defined(__AVX512VL__)
  /* These compilers do not evaluate cvtb2mask, so the mask is never a constant. */
  TIR_MASKED_BYTES(128)
  TIR_MASKED_BYTES(256)
  TIR_MASKED_BYTES(512)
#endif
  (void)is_store, (void)lane_bytes, (void)bytes, (void)memory, (void)vector, (void)mask;
  return 0;
}
