#include "tir.h"
TIR_TYPE(i32, 8)
TIR_TYPE(f32, 8)
TIR_VECTOR(f32, i32, 8)
TIR_FUSING(f32, 8)
TIR_VECTOR(i32, i32, 8)
TIR_FUNCTIONS_f32(8)

static int exp_sums_kernel(const f32* __restrict A, f32* __restrict S, i64 M, i64 N, char* tir_scratch) {
  {
    const i64 tir_i_extent = tir_max(M, 0);
    tir_Runs tir_runs = {{{0}}};
    #pragma omp parallel if (tir_i_extent > 1)
    for (tir_Chunk tir_chunk = {0, 0, 0}; tir_take(&tir_runs, tir_i_extent, &tir_chunk);) {
      for (i64 tir_task = tir_chunk.first; tir_task < tir_chunk.stop; ++tir_task) {
        const i64 i = tir_task;
        S[i] = 0.0f;
        if (0 < N / 8) {
          f32x8 S_1 = {0};
          S_1 = f32x8_splat(0.0f);
          {
            const i64 tir_k_stop = N / 8;
            for (i64 k = 0; k < tir_k_stop; ++k) {
              S_1 = S_1 + f32x8_exp(f32x8_load(&A[i * N + k * 8]));
            }
          }
          {
            const f32x8 tir_0 = tir_shuffle(f32x8, S_1, S_1, 4, 5, 6, 7, 0, 1, 2, 3);
            const f32x8 tir_1 = S_1 + tir_0;
            const f32x8 tir_2 = tir_shuffle(f32x8, tir_1, tir_1, 2, 3, 0, 1, 6, 7, 4, 5);
            const f32x8 tir_3 = tir_1 + tir_2;
            const f32x8 tir_4 = tir_shuffle(f32x8, tir_3, tir_3, 1, 0, 3, 2, 5, 4, 7, 6);
            const f32x8 tir_5 = tir_3 + tir_4;
            S[i] += tir_5[0];
          }
        }
        {
          const i64 tir_k_stop = (N + 7) / 8;
          for (i64 k = N / 8; k < tir_k_stop; ++k) {
            tir_keep_order();
            tir_stay_scalar();
            {
              const f32x8 tir_0 = f32x8_select(i32x8_below(N - k * 8), f32x8_exp(f32x8_load_if((f32*)((u64)A + (i * N + k * 8) * 4), i32x8_below(N - k * 8))), f32x8_splat(0.0f));
              const f32x8 tir_1 = tir_shuffle(f32x8, tir_0, tir_0, 4, 5, 6, 7, 0, 1, 2, 3);
              const f32x8 tir_2 = tir_0 + tir_1;
              const f32x8 tir_3 = tir_shuffle(f32x8, tir_2, tir_2, 2, 3, 0, 1, 6, 7, 4, 5);
              const f32x8 tir_4 = tir_2 + tir_3;
              const f32x8 tir_5 = tir_shuffle(f32x8, tir_4, tir_4, 1, 0, 3, 2, 5, 4, 7, 6);
              const f32x8 tir_6 = tir_4 + tir_5;
              if (N - k * 8 > 0) S[i] += tir_6[0];
            }
          }
        }
      }
    }
  }
  return 0;
}

int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {
  return exp_sums_kernel((const f32*)arguments[0], (f32*)arguments[1], sizes[0], sizes[1], scratch);
}

f64 tir_scratch_bytes(const i64* tir_sizes) {
  return 0;
}
