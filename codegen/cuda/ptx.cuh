// The card's instructions, one function each. emulator/device.h has the same functions. Shared-memory addresses are 32-bit.
#pragma once

struct __align__(64) TensorMap { u64 opaque[16]; };

// NVRTC lacks these.
#define __builtin_inff() __int_as_float(0x7f800000)
#define __builtin_nanf(payload) __int_as_float(0x7fc00000)
#define __builtin_inf() __longlong_as_double(0x7ff0000000000000)
#define __builtin_nan(payload) __longlong_as_double(0x7ff8000000000000)
#define tir_copy_bytes memcpy

// Dynamic shared memory from its first multiple of 1024, where swizzles repeat. A launch asks for 1024 bytes more than it uses.
TIR_INLINE u32 tir_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
TIR_INLINE unsigned char* tir_shared_memory() {
  extern __shared__ __align__(16) unsigned char tir_dynamic[];
  // The gap is a multiple of 16. With 1023 as the mask the compiler would not know that, and would join no loads into vectors.
  return tir_dynamic + (-tir_shared_address(tir_dynamic) & 1008);
}

// The warp's number along x; the whole warp calls it. The shuffle shows ptxas that a branch on it does not diverge.
TIR_INLINE int tir_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A barrier for `threads`, a multiple of 32. Barrier 0 is that of __syncthreads.
TIR_INLINE void tir_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// 16-bit floats, rounded to the nearest and to even

TIR_INLINE f32 f16_widen(f16 half) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
TIR_INLINE f16 f16_narrow(f32 value) {
  f16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
TIR_INLINE f32 bf16_widen(bf16 half) { return __uint_as_float((u32)half << 16); }
TIR_INLINE bf16 bf16_narrow(f32 value) {
  bf16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// Within 2 ulp. A denormal result is 0.
TIR_INLINE f32 tir_exp2(f32 power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}
// NaN if either is; -0 is less than 0.
TIR_INLINE f32 tir_greater(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One aligned access of 4, 8 or 16 bytes to global or shared memory

template <int BYTES> struct tir_Vector;
template <> struct tir_Vector<4> { typedef u32 Bits; };
template <> struct tir_Vector<8> { typedef uint2 Bits; };
template <> struct tir_Vector<16> { typedef uint4 Bits; };

template <class T, int N>
TIR_INLINE void tir_load(T (&to)[N], const T* from) {
  typedef typename tir_Vector<sizeof to>::Bits Bits;
  const Bits bits = *(const Bits*)from;
  memcpy(to, &bits, sizeof to);
}
template <class T, int N>
TIR_INLINE void tir_store(T* to, const T (&from)[N]) {
  typedef typename tir_Vector<sizeof from>::Bits Bits;
  Bits bits;
  memcpy(&bits, from, sizeof from);
  *(Bits*)to = bits;
}

// sm_80

// Writes 16 bytes: the first `bytes` from global memory, then zeros. Both addresses are multiples of 16.
TIR_INLINE void tir_cp_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
TIR_INLINE void tir_cp_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for this thread's groups of copies, but for the last PENDING.
template <int PENDING>
TIR_INLINE void tir_cp_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices of 16-bit elements. Lane 8 m + i gives the address of row i of matrix m.
// r[m] gets row lane / 4, columns 2 (lane % 4) and the next, of that matrix or of its transpose.
template <bool TRANSPOSED>
TIR_INLINE void tir_ldmatrix(u32 (&r)[4], u32 address) {
#define TIR_LDMATRIX(form)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory")
  if constexpr (TRANSPOSED) TIR_LDMATRIX(".trans");
  else TIR_LDMATRIX("");
}

// d += a b, for a 16 x 16 and b 16 x 8. With g = lane / 4 and c = 2 (lane % 4), and two elements to a register:
// a[i] starts at (g + 8 (i % 2), c + 8 (i / 2)); b0 at (c, g) and b1 at (c + 8, g); d[e] is (g + 8 (e / 2), c + e % 2).
template <bool IS_BF16>
TIR_INLINE void tir_mma(f32* d, const u32* a, u32 b0, u32 b1) {
#define TIR_MMA(types)                                                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32" types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (IS_BF16) TIR_MMA(".bf16.bf16");
  else TIR_MMA(".f16.f16");
}
// The same for bytes: a is 16 x 32 and b 32 x 8, with four elements to a register where the other has two. The sums wrap.
#define TIR_FOR_SIGNS(instruction, ...)                                      \
  if constexpr (A_SIGNED && B_SIGNED) instruction(".s8.s8", __VA_ARGS__);    \
  if constexpr (A_SIGNED && !B_SIGNED) instruction(".s8.u8", __VA_ARGS__);   \
  if constexpr (!A_SIGNED && B_SIGNED) instruction(".u8.s8", __VA_ARGS__);   \
  if constexpr (!A_SIGNED && !B_SIGNED) instruction(".u8.u8", __VA_ARGS__)
template <bool A_SIGNED, bool B_SIGNED>
TIR_INLINE void tir_mma(i32* d, const u32* a, u32 b0, u32 b1) {
#define TIR_BYTE_MMA(types, ...)                                                                                         \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32" types ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : __VA_ARGS__)
  TIR_FOR_SIGNS(TIR_BYTE_MMA, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sm_90a

// An mbarrier has 8 bytes. A phase ends when all arrivals are in and the bytes that they expect have landed.
TIR_INLINE void tir_mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// Waits while the current phase has this parity. The first phase has parity 0.
TIR_INLINE void tir_mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{\n.reg .pred ended;\nretry:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra retry;\n}" ::"r"(barrier), "r"(parity) : "memory");
}
TIR_INLINE void tir_mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// The same at the barrier of the cluster's block of this rank, which must have started and not ended.
TIR_INLINE void tir_mbarrier_arrive_in(u32 rank, u32 barrier) {
  asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier), "r"(rank) : "memory");
}
// A barrier for all threads of a cluster. It releases and acquires, so each then sees the mbarriers that the others have set up.
TIR_INLINE void tir_cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// An arrival that expects bytes. A TMA load brings its whole box, zero fill included.
TIR_INLINE void tir_mbarrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Orders earlier plain loads and stores to shared memory before those of TMA and wgmma.
TIR_INLINE void tir_fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Loads the box whose first element is at these coordinates, innermost first. `to` is a multiple of 128. With more BLOCKS, each
// in the cluster gets the box at that offset of its own shared memory, and the bytes count at its own barrier.
#define TIR_TMA_FORM(rank, suffix, corner, mask, ...)                                                        \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" suffix    \
               " [%0], [%1, {" corner "}], [%2]" mask ";"                                                    \
               ::"r"(to), "l"(map), "r"(barrier), "n"((1 << BLOCKS) - 1), __VA_ARGS__ : "memory")
#define TIR_TMA_LOAD(rank, corner, ...)                                                             \
  if constexpr (BLOCKS > 1) TIR_TMA_FORM(rank, ".multicast::cluster", corner, ", %3", __VA_ARGS__); \
  else TIR_TMA_FORM(rank, "", corner, "", __VA_ARGS__)
template <int BLOCKS = 1>
TIR_INLINE void tir_tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1) {
  TIR_TMA_LOAD("2d", "%4,%5", "r"(c0), "r"(c1));
}
template <int BLOCKS = 1>
TIR_INLINE void tir_tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1, int c2) {
  TIR_TMA_LOAD("3d", "%4,%5,%6", "r"(c0), "r"(c1), "r"(c2));
}
template <int BLOCKS = 1>
TIR_INLINE void tir_tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1, int c2, int c3) {
  TIR_TMA_LOAD("4d", "%4,%5,%6,%7", "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}
template <int BLOCKS = 1>
TIR_INLINE void tir_tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1, int c2, int c3, int c4) {
  TIR_TMA_LOAD("5d", "%4,%5,%6,%7,%8", "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4));
}

// Stores a box, but for what lies past the tensor's end. No coordinate is negative.
#define TIR_TMA_STORE(rank, corner, ...)                                                             \
  asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%1, {" corner "}], [%0];" \
               ::"r"(from), "l"(map), __VA_ARGS__ : "memory")
TIR_INLINE void tir_tma_store(u32 from, const TensorMap* map, int c0, int c1) { TIR_TMA_STORE("2d", "%2,%3", "r"(c0), "r"(c1)); }
TIR_INLINE void tir_tma_store(u32 from, const TensorMap* map, int c0, int c1, int c2) {
  TIR_TMA_STORE("3d", "%2,%3,%4", "r"(c0), "r"(c1), "r"(c2));
}
TIR_INLINE void tir_tma_store(u32 from, const TensorMap* map, int c0, int c1, int c2, int c3) {
  TIR_TMA_STORE("4d", "%2,%3,%4,%5", "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}
TIR_INLINE void tir_tma_store(u32 from, const TensorMap* map, int c0, int c1, int c2, int c3, int c4) {
  TIR_TMA_STORE("5d", "%2,%3,%4,%5,%6", "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4));
}
// Waits until this thread's TMA stores have read shared memory. Only the kernel's end says that they have written.
TIR_INLINE void tir_tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The accumulator's registers: their numbers in the text, and their operands.
#define TIR_TEN(tens) \
  "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9,"
#define TIR_THIRTY(a, b, c) TIR_TEN(a) TIR_TEN(b) TIR_TEN(c)
#define TIR_TEXT_32 TIR_THIRTY(, 1, 2) "%30,%31"
#define TIR_TEXT_64 TIR_THIRTY(, 1, 2) TIR_THIRTY(3, 4, 5) "%60,%61,%62,%63"
#define TIR_TEXT_128 \
  TIR_THIRTY(, 1, 2) TIR_THIRTY(3, 4, 5) TIR_THIRTY(6, 7, 8) TIR_THIRTY(9, 10, 11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define TIR_HELD_8(as, d) as((d)[0]), as((d)[1]), as((d)[2]), as((d)[3]), as((d)[4]), as((d)[5]), as((d)[6]), as((d)[7])
#define TIR_HELD_32(as, d) TIR_HELD_8(as, d), TIR_HELD_8(as, d + 8), TIR_HELD_8(as, d + 16), TIR_HELD_8(as, d + 24)
#define TIR_HELD_64(as, d) TIR_HELD_32(as, d), TIR_HELD_32(as, d + 32)
#define TIR_HELD_128(as, d) TIR_HELD_64(as, d), TIR_HELD_64(as, d + 64)
#define TIR_WGMMA_OF(types, columns, count, operands, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" types " {" TIR_TEXT_##count "}, " operands ";" \
               : TIR_HELD_##count("+f", d) : __VA_ARGS__)
#define TIR_WGMMA(columns, ...)                                                          \
  if constexpr (N == columns && IS_BF16) TIR_WGMMA_OF(".bf16.bf16", columns, __VA_ARGS__); \
  if constexpr (N == columns && !IS_BF16) TIR_WGMMA_OF(".f16.f16", columns, __VA_ARGS__)

// d += a b, for a 64 x 16 and b 16 x N in shared memory, by the 128 threads of a warpgroup.
// d[e] is at row 16 warp + lane / 4 + 8 (e / 2 % 2) and column 8 (e / 4) + 2 (lane % 4) + e % 2.
// A descriptor is address / 16 | leading / 16 << 16 | stride / 16 << 32 | 1 << 62. Before the swizzle, element (mn, k) is at
//   K-major:   address + mn / 8 * stride + mn % 8 * 128 + 2 k
//   MN-major:  address + mn / 64 * leading + mn % 64 * 2 + k / 8 * stride + k % 8 * 128
template <int N, bool IS_BF16, bool A_MN_MAJOR, bool B_MN_MAJOR>
TIR_INLINE void tir_wgmma(f32* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
#define TIR_SHARED_A "l"(a), "l"(b), "n"((int)A_MN_MAJOR), "n"((int)B_MN_MAJOR)
  TIR_WGMMA(64, 32, "%32, %33, 1, 1, 1, %34, %35", TIR_SHARED_A);
  TIR_WGMMA(128, 64, "%64, %65, 1, 1, 1, %66, %67", TIR_SHARED_A);
  TIR_WGMMA(256, 128, "%128, %129, 1, 1, 1, %130, %131", TIR_SHARED_A);
}
// The same with a in registers, where a[e] has the row and the column of d[e]. They must not change until the wait.
template <int N, bool IS_BF16, bool B_MN_MAJOR>
TIR_INLINE void tir_wgmma(f32* d, const u16* a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
  u32 pairs[4];
  memcpy(pairs, a, sizeof pairs);
#define TIR_HELD_A "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "l"(b), "n"((int)B_MN_MAJOR)
  TIR_WGMMA(64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", TIR_HELD_A);
  TIR_WGMMA(128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", TIR_HELD_A);
  TIR_WGMMA(256, 128, "{%128,%129,%130,%131}, %132, 1, 1, 1, %133", TIR_HELD_A);
}
// For bytes: a is 64 x 32 and b 32 x N, both K-major in shared memory. The sums wrap.
template <int N, bool A_SIGNED, bool B_SIGNED>
TIR_INLINE void tir_wgmma(i32* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
#define TIR_BYTE_WGMMA(types, columns, count, operands)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32" types " {" TIR_TEXT_##count "}, " operands ", 1;" \
               : TIR_HELD_##count("+r", d) : "l"(a), "l"(b))
  if constexpr (N == 64) { TIR_FOR_SIGNS(TIR_BYTE_WGMMA, 64, 32, "%32, %33"); }
  if constexpr (N == 128) { TIR_FOR_SIGNS(TIR_BYTE_WGMMA, 128, 64, "%64, %65"); }
  if constexpr (N == 256) { TIR_FOR_SIGNS(TIR_BYTE_WGMMA, 256, 128, "%128, %129"); }
}
// Comes before the first wgmma, and between any other use of its registers and the next wgmma on them.
TIR_INLINE void tir_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TIR_INLINE void tir_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
TIR_INLINE void tir_wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// ptxas spares a wgmma the zeroing of its accumulator only if no register's zero is a copy of another's.
TIR_INLINE f32 tir_zero() {
  f32 zero;
  asm volatile("mov.f32 %0, 0f00000000;" : "=f"(zero));
  return zero;
}
// The compiler does not know that a fence or a wait concerns the accumulator. It moves no use of it across this.
template <int N>
TIR_INLINE void tir_pin(f32 (&d)[N]) {
#pragma unroll
  for (int e = 0; e < N; ++e) asm volatile("" : "+f"(d[e])::"memory");
}
template <int N>
TIR_INLINE void tir_pin(i32 (&d)[N]) {
#pragma unroll
  for (int e = 0; e < N; ++e) asm volatile("" : "+r"(d[e])::"memory");
}
template <int N>
TIR_INLINE void tir_pin(u16 (&a)[N]) {
#pragma unroll
  for (int e = 0; e < N; e += 2) {
    u32 pair;
    memcpy(&pair, a + e, sizeof pair);
    asm volatile("" : "+r"(pair)::"memory");
    memcpy(a + e, &pair, sizeof pair);
  }
}

// A whole warpgroup lowers or raises its registers a thread to N.
template <int N>
TIR_INLINE void tir_release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N>
TIR_INLINE void tir_claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
