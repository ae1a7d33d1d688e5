// What a kernel calls in the emulator's core, which is compiled once. ptx.cuh says what the device functions mean.
#pragma once

#define TIR_EMULATED
#include "../host.h"

struct tir_Triple { u32 x, y, z; };
struct tir_Place { tir_Triple thread, block, threads, blocks; };
struct tir_Kernel {
  const char* name;
  void (*run)(void** args);
  int most_threads, cluster_blocks;
};
struct tir_Module {
  int (*entry)(void* const* arguments, const i64* sizes, char* scratch);
  int argument_count;
  const tir_Kernel* kernels;
  const char* architecture;
  i64 most_shared_bytes;
};

int tir_emulate(const tir_Module& module, void* const* arguments, const i64* sizes, char* scratch);

// A fiber never sees these two change.
__attribute__((const)) const tir_Place* tir_place();
__attribute__((const)) unsigned char* tir_shared_memory();
u32 tir_shared_address(const void* pointer);
void tir_check_access(const void* pointer, int bytes);
void tir_watch(const void* pointer, u64 bytes);  // a plain access, in a module whose compiler reports those

// For the counters, in a module that is profiled. `site` tells the instructions of a line apart.
enum class tir_Access { load, store, atomic };
void tir_count(tir_Access access, const void* pointer, u64 bytes, const void* site = nullptr);
void tir_count_tensor(int products, int operand_bytes);  // the thread's share of the multiply-adds of a tensor core
void tir_at_line(int line);
struct tir_Loop {  // lives as long as a loop of the kernel runs
  u64 outside, trips = 0;
  tir_Loop(int line);
  ~tir_Loop();
  bool is_new();
  bool next_trip();
};

void __syncthreads();
void tir_cluster_sync();
void __syncwarp(u32 mask = ~0u);
void tir_sync(int id, int threads);
u64 tir_shuffle_xor(u32 mask, u64 bits, int distance, int width);

f32 f16_widen(f16 half);
f16 f16_narrow(f32 value);
f32 bf16_widen(bf16 half);
bf16 bf16_narrow(f32 value);

void tir_cp_async(u32 to, const void* from, int bytes);
void tir_cp_commit();
void tir_cp_wait_for(int pending);

void tir_mbarrier_init(u32 barrier, int arrivals);
void tir_mbarrier_wait(u32 barrier, u32 parity);
void tir_mbarrier_arrive(u32 barrier);
void tir_mbarrier_arrive_in(u32 rank, u32 barrier);
void tir_mbarrier_expect(u32 barrier, int bytes);
void tir_fence_async();
void tir_tma_load_at(int blocks, u32 to, const TensorMap* map, u32 barrier, int rank, const int* corner);
void tir_tma_store_at(u32 from, const TensorMap* map, int rank, const int* corner);
void tir_tma_store_wait();

void tir_load_matrices(bool transposed, u32* registers, u32 address);
enum class tir_Factor { f16, bf16, i8, u8 };
void tir_multiply(tir_Factor a_type, tir_Factor b_type, void* d, const u32* a, u32 b0, u32 b1);

void tir_pin_bytes(const void* registers, int bytes);
void tir_wgmma_fence();
void tir_wgmma_issue(int columns, tir_Factor a_type, tir_Factor b_type, bool a_mn_major, bool b_mn_major, void* d, u64 a, u64 b,
                     const u16* held_a);
void tir_wgmma_commit();
void tir_wgmma_wait_for(int pending);
