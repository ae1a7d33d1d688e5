// CUDA's keywords and built-in functions, and all of ptx.cuh, for the host's C++ compiler. It comes before a module's text.
// It includes no system header, so it builds fast and takes no names from users.
#pragma once

#ifdef TIR_PROFILED
void tir_count_product(int bytes);  // a fused multiply-add of floats, which scalars.h asks for by these names
#define __builtin_fma(...) (tir_count_product(8), __builtin_fma(__VA_ARGS__))
#define __builtin_fmaf(...) (tir_count_product(4), __builtin_fmaf(__VA_ARGS__))
#endif
#include "calls.h"
#undef TIR_INLINE
#undef TIR_MATH

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __restrict__  // other fibers write through the same pointer while this one waits at a barrier

// In a profiled module the compiler reports each plain access, but in the functions that count for themselves.
#ifdef TIR_PROFILED
#define TIR_COUNT(...) __VA_ARGS__
#define TIR_SELF_COUNTING __attribute__((no_sanitize("thread")))
#define TIR_FOR(line) for (tir_Loop tir_loop(line); tir_loop.is_new();) TIR_TRIPS
#define TIR_TRIPS(...) for (__VA_ARGS__) if (tir_loop.next_trip())
#else
#define TIR_COUNT(...)
#define TIR_SELF_COUNTING
#endif

#define tir_copy_bytes __builtin_memcpy

#define threadIdx (tir_place()->thread)
#define blockIdx (tir_place()->block)
#define blockDim (tir_place()->threads)
#define gridDim (tir_place()->blocks)

#define TIR_UNARY(name) extern "C" f64 name(f64) noexcept; extern "C" f32 name##f(f32) noexcept;
#define TIR_BINARY(name) extern "C" f64 name(f64, f64) noexcept; extern "C" f32 name##f(f32, f32) noexcept;
// These are all of C99's functions from floats to a float, so that any of them can be an operator.
TIR_UNARY(exp) TIR_UNARY(exp2) TIR_UNARY(expm1) TIR_UNARY(sqrt) TIR_UNARY(cbrt) TIR_UNARY(fabs)
TIR_UNARY(log) TIR_UNARY(log2) TIR_UNARY(log10) TIR_UNARY(log1p) TIR_UNARY(logb)
TIR_UNARY(sin) TIR_UNARY(cos) TIR_UNARY(tan) TIR_UNARY(asin) TIR_UNARY(acos) TIR_UNARY(atan)
TIR_UNARY(sinh) TIR_UNARY(cosh) TIR_UNARY(tanh) TIR_UNARY(asinh) TIR_UNARY(acosh) TIR_UNARY(atanh)
TIR_UNARY(erf) TIR_UNARY(erfc) TIR_UNARY(lgamma) TIR_UNARY(tgamma) TIR_UNARY(floor) TIR_UNARY(ceil)
TIR_UNARY(trunc) TIR_UNARY(round) TIR_UNARY(rint) TIR_UNARY(nearbyint)
TIR_BINARY(pow) TIR_BINARY(fmod) TIR_BINARY(remainder) TIR_BINARY(atan2) TIR_BINARY(hypot)
TIR_BINARY(copysign) TIR_BINARY(nextafter) TIR_BINARY(fmax) TIR_BINARY(fmin) TIR_BINARY(fdim)
extern "C" f64 fma(f64, f64, f64) noexcept;
extern "C" f32 fmaf(f32, f32, f32) noexcept;
static inline f32 rsqrtf(f32 x) { return 1 / sqrtf(x); }
static inline f32 __fmul_rn(f32 a, f32 b) { return a * b; }
static inline f64 __dmul_rn(f64 a, f64 b) { return a * b; }
static inline f32 tir_exp2(f32 power) { return power < -126 ? 0 : exp2f(power); }
static inline f32 tir_greater(f32 a, f32 b) { return a != a || a > b || (a == b && __builtin_signbit(b)) ? a : b; }

template <class To, class From>
To tir_bits(From from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
static inline u32 __float_as_uint(f32 x) { return tir_bits<u32>(x); }
static inline f32 __uint_as_float(u32 x) { return tir_bits<f32>(x); }
static inline i32 __float_as_int(f32 x) { return tir_bits<i32>(x); }
static inline f32 __int_as_float(i32 x) { return tir_bits<f32>(x); }
static inline i64 __double_as_longlong(f64 x) { return tir_bits<i64>(x); }
static inline f64 __longlong_as_double(i64 x) { return tir_bits<f64>(x); }

// These are the overloads that CUDA has. Fibers take turns only where they wait, so plain accesses are atomic.
#define TIR_SHUFFLE(T)                                                                \
  static inline T __shfl_xor_sync(u32 mask, T value, int distance, int width = 32) {  \
    return tir_bits<T>(tir_shuffle_xor(mask, tir_bits<u64>(value), distance, width)); \
  }
#define TIR_ATOMIC(T, name, result, ...)                            \
  TIR_SELF_COUNTING static inline T name(T* address, __VA_ARGS__) { \
    tir_check_access(address, sizeof(T));                           \
    TIR_COUNT(tir_count(tir_Access::atomic, address, sizeof(T)));   \
    const T old = *address;                                         \
    *address = result;                                              \
    return old;                                                     \
  }
#define TIR_ADD(T, Wrapping) TIR_ATOMIC(T, atomicAdd, (T)((Wrapping)old + value), T value)
#define TIR_SWAP(T) TIR_ATOMIC(T, atomicCAS, old == expected ? value : old, T expected, T value)
TIR_SHUFFLE(i32) TIR_SHUFFLE(u32) TIR_SHUFFLE(i64) TIR_SHUFFLE(u64) TIR_SHUFFLE(f32) TIR_SHUFFLE(f64)
TIR_ADD(i32, u32) TIR_ADD(u32, u32) TIR_ADD(u64, u64) TIR_ADD(f32, f32) TIR_ADD(f64, f64)
TIR_SWAP(i32) TIR_SWAP(u32) TIR_SWAP(u64)

template <class T, int N>
TIR_SELF_COUNTING void tir_load(T (&to)[N], const T* from) {
  static_assert(sizeof to == 4 || sizeof to == 8 || sizeof to == 16, "a vector has 4, 8 or 16 bytes");
  tir_check_access(from, sizeof to);
  TIR_COUNT(tir_count(tir_Access::load, from, sizeof to));
  __builtin_memcpy(to, from, sizeof to);
}
template <class T, int N>
TIR_SELF_COUNTING void tir_store(T* to, const T (&from)[N]) {
  static_assert(sizeof from == 4 || sizeof from == 8 || sizeof from == 16, "a vector has 4, 8 or 16 bytes");
  tir_check_access(to, sizeof from);
  TIR_COUNT(tir_count(tir_Access::store, to, sizeof from));
  __builtin_memcpy(to, from, sizeof from);
}

template <int PENDING>
void tir_cp_wait() { tir_cp_wait_for(PENDING); }
template <bool TRANSPOSED>
void tir_ldmatrix(u32 (&r)[4], u32 address) {
  TIR_COUNT(tir_count(tir_Access::load, tir_shared_memory() + (address - tir_shared_address(tir_shared_memory())), 16));
  tir_load_matrices(TRANSPOSED, r, address);
}
constexpr tir_Factor tir_half(bool is_bf16) { return is_bf16 ? tir_Factor::bf16 : tir_Factor::f16; }
constexpr tir_Factor tir_byte(bool is_signed) { return is_signed ? tir_Factor::i8 : tir_Factor::u8; }
template <bool IS_BF16>
void tir_mma(f32* d, const u32* a, u32 b0, u32 b1) {
  TIR_COUNT(tir_count_tensor(16 * 8 * 16 / 32, 2));
  tir_multiply(tir_half(IS_BF16), tir_half(IS_BF16), d, a, b0, b1);
}
template <bool A_SIGNED, bool B_SIGNED>
void tir_mma(i32* d, const u32* a, u32 b0, u32 b1) {
  TIR_COUNT(tir_count_tensor(16 * 8 * 32 / 32, 1));
  tir_multiply(tir_byte(A_SIGNED), tir_byte(B_SIGNED), d, a, b0, b1);
}

template <int BLOCKS = 1, class... Rest>
void tir_tma_load(u32 to, const TensorMap* map, u32 barrier, int c0, int c1, Rest... rest) {
  const int corner[] = {c0, c1, (int)rest...};
  tir_tma_load_at(BLOCKS, to, map, barrier, 2 + sizeof...(Rest), corner);
}
template <class... Rest>
void tir_tma_store(u32 from, const TensorMap* map, int c0, int c1, Rest... rest) {
  const int corner[] = {c0, c1, (int)rest...};
  tir_tma_store_at(from, map, 2 + sizeof...(Rest), corner);
}

template <int N, bool IS_BF16, bool A_MN_MAJOR, bool B_MN_MAJOR>
void tir_wgmma(f32* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
  TIR_COUNT(tir_count_tensor(64 * N * 16 / 128, 2));
  tir_wgmma_issue(N, tir_half(IS_BF16), tir_half(IS_BF16), A_MN_MAJOR, B_MN_MAJOR, d, a, b, nullptr);
}
template <int N, bool IS_BF16, bool B_MN_MAJOR>
void tir_wgmma(f32* d, const u16* a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
  TIR_COUNT(tir_count_tensor(64 * N * 16 / 128, 2));
  tir_wgmma_issue(N, tir_half(IS_BF16), tir_half(IS_BF16), false, B_MN_MAJOR, d, 0, b, a);
}
template <int N, bool A_SIGNED, bool B_SIGNED>
void tir_wgmma(i32* d, u64 a, u64 b) {
  static_assert(N == 64 || N == 128 || N == 256, "wgmma has 64, 128 or 256 columns");
  TIR_COUNT(tir_count_tensor(64 * N * 32 / 128, 1));
  tir_wgmma_issue(N, tir_byte(A_SIGNED), tir_byte(B_SIGNED), false, false, d, a, b, nullptr);
}
template <int PENDING>
void tir_wgmma_wait() { tir_wgmma_wait_for(PENDING); }
template <class T, int N>
void tir_pin(T (&registers)[N]) { tir_pin_bytes(registers, sizeof registers); }
static inline f32 tir_zero() { return 0; }
static inline int tir_warp() { return threadIdx.x / 32; }
template <int N>
void tir_release_registers() { static_assert(N >= 24 && N <= 256 && N % 8 == 0, "setmaxnreg takes 24, 32, ... 256"); }
template <int N>
void tir_claim_registers() { tir_release_registers<N>(); }

// Calls a kernel with arguments given as for cuLaunchKernel. Braces evaluate from left to right.
template <class... Parameters>
void tir_apply(void (*kernel)(Parameters...), void** args) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters&... values) { kernel(values...); }
  };
  Call{kernel, *(Parameters*)*args++...};
}
template <auto KERNEL>
void tir_run(void** args) { tir_apply(KERNEL, args); }
