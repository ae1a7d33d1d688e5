#include "tir.h"

static int gather_kernel(const f32* __restrict Table, const i32* __restrict At, f32 scale, f32* __restrict Out, i64 M, i64 N, char* tir_scratch) {
  int tir_fault = 0;
  for (i64 i = 0; i < N; ++i) {
    tir_stay_inside();
    if (!tir_check((i64)At[i], M, 1, &tir_fault)) return tir_fault;
    Out[i] = tir_rounded(Table[(i64)At[i]] * scale);
  }
  return tir_fault;
}

int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
  return gather_kernel((const f32*)arguments[0], (const i32*)arguments[1], *(f32*)arguments[2], (f32*)arguments[3], sizes[0], sizes[1], scratch);
}

f64 tir_scratch_bytes(const i64* tir_sizes) {
  return 0;
}
