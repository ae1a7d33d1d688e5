/* Moves between lanes. The numbers say which lane each of the result's comes from: those of `a` are
 * counted first, and then those of `b`. V is the type of the result. */
#pragma once

/* V is also the type of the operands. */
#ifdef __clang__
#define tir_shuffle(V, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define tir_shuffle(V, a, b, ...) __builtin_shuffle(a, b, (V##_mask){__VA_ARGS__})
#endif

/* V is longer or shorter than the operands. */
#if defined(__clang__) || TIR_HAS_BUILTIN(__builtin_shufflevector)
#define tir_resize(V, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else /* GCC before 12 */
#define tir_resize(V, a, b, ...)                                                             \
  ({                                                                                         \
    const __typeof__(a) tir_both[] = {a, b};                                                 \
    const int tir_from[] = {__VA_ARGS__}, tir_count = sizeof(a) / sizeof tir_both[0][0];     \
    V tir_to = {0};                                                                          \
    TIR_UNROLL for (unsigned tir_at = 0; tir_at < sizeof tir_from / sizeof(int); ++tir_at)   \
      tir_to[tir_at] = tir_both[tir_from[tir_at] / tir_count][tir_from[tir_at] % tir_count]; \
    tir_to;                                                                                  \
  })
#endif

/* Of 16 floats, the one that the last four bits of each lane of `at` name. */
#ifndef __clang__
#define tir_look_up(table, at) __builtin_shuffle(table, at)
#elif defined(__AVX512F__)
#define tir_look_up(table, at) __builtin_ia32_permvarsf512(table, at)
#else
#define tir_look_up(table, at)                                     \
  ({                                                               \
    const __typeof__(at) tir_at = (at) & 15;                       \
    __typeof__(+(table)) tir_all = (table), tir_to = tir_all;      \
    for (int tir_lane = 0; tir_lane < 16; ++tir_lane)              \
      tir_to[tir_lane] = tir_all[tir_at[tir_lane]];                \
    tir_to;                                                        \
  })
#endif
