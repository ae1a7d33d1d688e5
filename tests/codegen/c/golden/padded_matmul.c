#include "tir.h"
TIR_TYPE(i32, 8)
TIR_TYPE(f32, 8)
TIR_VECTOR(f32, i32, 8)
TIR_FUSING(f32, 8)

static int matmul_kernel(const f32* __restrict A, const f32* __restrict B, f32* __restrict C, char* tir_scratch) {
  for (i64 jo = 0; jo < 2; ++jo) {
    f32 B_pad[320] __attribute__((aligned(64)));
    for (i64 k = 0; k < 20; ++k) {
      for (i64 j = 0; j < 16; ++j) {
        tir_stay_scalar();
        B_pad[k * 16 + j] = jo * 16 + j < 31 ? B[k * 31 + jo * 16 + j] : 0.0f;
      }
    }
    for (i64 io = 0; io < 8; ++io) {
      f32 A_pad[40] __attribute__((aligned(64)));
      f32 C_pad[32] __attribute__((aligned(64)));
      for (i64 i = 0; i < 2; ++i) {
        tir_stay_scalar();
        for (i64 k = 0; k < 20; ++k) {
          A_pad[i * 20 + k] = io * 2 + i < 15 ? A[io * 40 + i * 20 + k] : 0.0f;
        }
      }
      f32x8_store(&C_pad[0], f32x8_splat(0.0f));
      f32x8_store(&C_pad[8], f32x8_splat(0.0f));
      f32x8_store(&C_pad[16], f32x8_splat(0.0f));
      f32x8_store(&C_pad[24], f32x8_splat(0.0f));
      {
        f32x8 C_pad_1 = {0};
        f32x8 C_pad_2 = {0};
        f32x8 C_pad_3 = {0};
        f32x8 C_pad_4 = {0};
        C_pad_1 = f32x8_load(&C_pad[0]);
        C_pad_2 = f32x8_load(&C_pad[8]);
        C_pad_3 = f32x8_load(&C_pad[16]);
        C_pad_4 = f32x8_load(&C_pad[24]);
        for (i64 k = 0; k < 20; ++k) {
          C_pad_1 = f32x8_fma(f32x8_splat(A_pad[k]), f32x8_load(&B_pad[k * 16]), C_pad_1);
          C_pad_2 = f32x8_fma(f32x8_splat(A_pad[k]), f32x8_load(&B_pad[k * 16 + 8]), C_pad_2);
          C_pad_3 = f32x8_fma(f32x8_splat(A_pad[k + 20]), f32x8_load(&B_pad[k * 16]), C_pad_3);
          C_pad_4 = f32x8_fma(f32x8_splat(A_pad[k + 20]), f32x8_load(&B_pad[k * 16 + 8]), C_pad_4);
        }
        f32x8_store(&C_pad[0], C_pad_1);
        f32x8_store(&C_pad[8], C_pad_2);
        f32x8_store(&C_pad[16], C_pad_3);
        f32x8_store(&C_pad[24], C_pad_4);
      }
      {
        const i64 tir_i_stop = tir_min(2, 15 - io * 2);
        for (i64 i = 0; i < tir_i_stop; ++i) {
          const i64 tir_j_stop = tir_min(16, 31 - jo * 16);
          for (i64 j = 0; j < tir_j_stop; ++j) {
            C[io * 62 + i * 31 + jo * 16 + j] = C_pad[i * 16 + j];
          }
        }
      }
    }
  }
  return 0;
}

int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
  return matmul_kernel((const f32*)arguments[0], (const f32*)arguments[1], (f32*)arguments[2], scratch);
}

f64 tir_scratch_bytes(const i64* tir_sizes) {
  return 0;
}
