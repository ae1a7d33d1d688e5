/* The maximum and the minimum of two vectors. x86 has instructions for them, which Clang finds by
 * itself and GCC does not. */
#pragma once

/* `name` is the instruction's, less its "max" or "min". The rest are its operands. */
#define TIR_CHOSEN(T, BYTES, prefix, name, ...)                             \
  if (lane_bytes == sizeof(T) && bytes == BYTES) {                          \
    typedef T F __attribute__((vector_size(BYTES), aligned(1), may_alias)); \
    const F x = *(F*)a, y = *(const F*)b;                                   \
    *(F*)a = is_greater ? __builtin_ia32_##prefix##max##name(__VA_ARGS__)   \
                        : __builtin_ia32_##prefix##min##name(__VA_ARGS__);  \
    return 1;                                                               \
  }
#define TIR_CHOSEN_INTEGER(T, BYTES, name, ...)   \
  if (is_unsigned) {                              \
    TIR_CHOSEN(T, BYTES, p, u##name, __VA_ARGS__) \
  } else {                                        \
    TIR_CHOSEN(T, BYTES, p, s##name, __VA_ARGS__) \
  }

/* Both of these are `a = a > b ? a : b`, or the same with <. They return 0 if the machine has no
 * instruction for these sizes. */

TIR_INLINE int tir_chosen_float(int is_greater, int lane_bytes, int bytes, void* a, const void* b) {
#if defined(__AVX__)
  TIR_CHOSEN(f32, 32, , ps256, x, y)
  TIR_CHOSEN(f64, 32, , pd256, x, y)
#endif
  (void)is_greater, (void)lane_bytes, (void)bytes, (void)a, (void)b;
  return 0;
}

TIR_INLINE int tir_chosen_integer(int is_greater, int is_unsigned, int lane_bytes, int bytes,
                                  void* a, const void* b) {
#if defined(__AVX2__) && !defined(__clang__)
  TIR_CHOSEN_INTEGER(char, 32, b256, x, y)
  TIR_CHOSEN_INTEGER(i16, 32, w256, x, y)
  TIR_CHOSEN_INTEGER(i32, 32, d256, x, y)
#endif
#if defined(__AVX512BW__) && !defined(__clang__) /* with every lane */
  TIR_CHOSEN_INTEGER(char, 64, b512_mask, x, y, x, -1)
  TIR_CHOSEN_INTEGER(i16, 64, w512_mask, x, y, x, -1)
  TIR_CHOSEN_INTEGER(i32, 64, d512_mask, x, y, x, -1)
  TIR_CHOSEN_INTEGER(i64, 64, q512_mask, x, y, x, -1)
#endif
  (void)is_greater, (void)is_unsigned, (void)lane_bytes, (void)bytes, (void)a, (void)b;
  return 0;
}

/* The same for floats, but a NaN in `a` stays: the instruction's mask leaves those lanes out. */
TIR_INLINE int tir_chosen_or_nan(int is_greater, int lane_bytes, int bytes, void* a,
                                 const void* b) {
#if defined(__AVX512F__) && !defined(__clang__) /* 7 is "ordered", 4 the current rounding mode */
  TIR_CHOSEN(f32, 64, , ps512_mask, x, y, x, __builtin_ia32_cmpps512_mask(x, x, 7, -1, 4), 4)
  TIR_CHOSEN(f64, 64, , pd512_mask, x, y, x, __builtin_ia32_cmppd512_mask(x, x, 7, -1, 4), 4)
#endif
  (void)is_greater, (void)lane_bytes, (void)bytes, (void)a, (void)b;
  return 0;
}

#define TIR_EXTREMES(T, V, M)                                                                    \
  TIR_INLINE V V##_extreme(int is_greater, V a, V b) {                                           \
    const M is_nan = (M)(a != a); /* as a float, a lane of -1 is itself a NaN */                 \
    if ((T)0.5 == 0) {                                                                           \
      if (tir_chosen_integer(is_greater, (T)-1 > 0, sizeof(T), sizeof(V), &a, &b)) return a;     \
    } else {                                                                                     \
      if (tir_chosen_or_nan(is_greater, sizeof(T), sizeof(V), &a, &b)) return a;                 \
      if (tir_chosen_float(is_greater, sizeof(T), sizeof(V), &a, &b)) return (V)((M)a | is_nan); \
    }                                                                                            \
    return V##_select(is_nan | (M)(is_greater ? a > b : a < b), a, b);                           \
  }                                                                                              \
  TIR_INLINE V V##_maximum(V a, V b) { return V##_extreme(1, a, b); }                            \
  TIR_INLINE V V##_minimum(V a, V b) { return V##_extreme(0, a, b); }
