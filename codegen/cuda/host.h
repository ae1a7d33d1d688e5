/* Support for the generated code that launches kernels, in C or C++. It includes no system header, so it takes no names. */
#pragma once

#define TIR_INLINE static inline __attribute__((unused))
#define TIR_MATH(name) __builtin_##name
#include "../c/scalars.h"

#ifdef __cplusplus
#define TIR_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define TIR_EXPORT __attribute__((visibility("default")))
#endif

/* Sizes of scratch memory are doubles, which cannot overflow. Each temporary starts at a cache line. */
TIR_INLINE f64 tir_lines(f64 tir_bytes) { return tir_bytes < 0x1p52 ? (f64)(((i64)tir_bytes + 63) & ~63) : tir_bytes; }

typedef struct __attribute__((aligned(64))) TensorMap { u64 opaque[16]; } TensorMap;

/* The emulator defines these functions, and card.h has them for a card. Once one has failed, the rest do nothing, and the call
 * raises. */
#ifdef TIR_EMULATED
/* The arrays have `rank` entries, innermost first. What lies out of bounds loads as zero, and an extent may be 0. */
void tir_tensor_map(TensorMap* map, const void* data, int element_bytes, int rank, const i64* extents, const i64* stride_bytes,
                    const i64* box, int swizzle_bytes);
void tir_launch(int kernel, const i64* grid, const i64* block, i64 shared_bytes, void** args);
void tir_clear_fault(int* device_pointer);
int tir_read_fault(int* device_pointer); /* waits for the launches before it */
#else
#include "card.h"
#endif
