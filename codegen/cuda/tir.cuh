// Support for generated kernels. Each PTX instruction that it uses is one function of ptx.cuh, or of the emulator.
#pragma once
#define TIR_INLINE static __device__ __forceinline__
#define TIR_MATH(name) name
#include "../c/scalars.h"
#ifndef TIR_EMULATED
#include "ptx.cuh"
#endif

TIR_INLINE bool tir_check(i64 index, i64 extent, int code, int* fault) {
  if (index >= 0 && index < extent) return true;
  *(volatile int*)fault = code;
  return false;
}
#define tir_is_sound(fault) (!*(volatile int*)(fault))

// The same bits as another type, which may be wider.
template <class To, class From>
TIR_INLINE To tir_as(From value) {
  union { To to; From from; } both = {};
  both.from = value;
  return both.to;
}
template <int BYTES> struct tir_word { typedef u32 type; };
template <> struct tir_word<8> { typedef u64 type; };

// Reductions across threads

// A value under 4 bytes is updated within its aligned word.
template <class T, class Combine>
TIR_INLINE void tir_atomic(T* element, T term, Combine combine) {
  typedef typename tir_word<sizeof(T)>::type Word;
  const int before = (u64)element % sizeof(Word), shift = 8 * before;
  Word* word = (Word*)((char*)element - before);
  const Word mask = ~(Word)0 >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  for (Word seen = *(volatile Word*)word, old = ~seen; old != seen;) {
    old = seen;
    seen = atomicCAS(word, old, (old & ~mask) | (tir_as<Word>(combine(tir_as<T>(old >> shift), term)) << shift & mask));
  }
}

template <class T>
TIR_INLINE void tir_atomic_sum(T* element, T term) { atomicAdd(element, term); }
TIR_INLINE void tir_atomic_sum(i64* element, i64 term) { atomicAdd((u64*)element, (u64)term); }

// The value of the lane whose number is this one's XOR `distance`. The whole warp calls it.
template <class T>
TIR_INLINE T tir_shuffled(T value, int distance) {
  return tir_as<T>(__shfl_xor_sync(~0u, tir_as<typename tir_word<sizeof(T)>::type>(value), distance));
}

// THREADS threads form groups of MEMBERS, by `position`; the first of each gets its group's total.
// IN_ORDER says that a position is the thread's number. WAITING is as in tir_barrier.
template <int WAITING>
TIR_INLINE void tir_barrier() {  // for the first WAITING threads, or if that is 0, for all
  if constexpr (WAITING) tir_sync(1, WAITING);
  else __syncthreads();
}

template <int MEMBERS, int THREADS, bool IN_ORDER, int WAITING, class T, class Combine>
TIR_INLINE T tir_reduce(T value, Combine combine, T* room, int position) {
  // Shuffles combine as many neighbours as surely share a warp and a group; the rest goes through shared memory.
  constexpr int lowest_bit = MEMBERS & -MEMBERS, near = !IN_ORDER || THREADS % 32 ? 1 : lowest_bit < 32 ? lowest_bit : 32;
  constexpr int parts = MEMBERS / near;
#pragma unroll
  for (int distance = near / 2; distance; distance /= 2) value = combine(value, tir_shuffled(value, distance));
  if constexpr (parts > 1) {
    const bool holds_part = position % near == 0;
    const int slot = position / near, part = slot % parts;
    if (holds_part) room[slot] = value;
    tir_barrier<WAITING>();
    int left = parts;
    for (; left > 8; left = (left + 1) / 2) {
      if (holds_part && part < left / 2) room[slot] = value = combine(value, room[slot + (left + 1) / 2]);
      tir_barrier<WAITING>();
    }
    if (holds_part && part == 0)
      for (int other = 1; other < left; ++other) value = combine(value, room[slot + other]);
    tir_barrier<WAITING>();
  }
  return value;
}

// Shared memory

// Where a swizzle of SPAN bytes puts the element at `index`, for elements of BYTES.
template <int SPAN, int BYTES>
TIR_INLINE u32 tir_swizzle(u32 index) {
  return SPAN ? index ^ index / (128 / BYTES) % (SPAN ? SPAN / 16 : 1) * (16 / BYTES) : index;
}

template <int SPAN, class T>
TIR_INLINE void tir_copy_async(T* to, const T* from, int count) {
  tir_cp_async(tir_swizzle<SPAN, 1>(tir_shared_address(to)), from, count * (int)sizeof(T));
}

// Tensor cores. A fragment is 16 x 16, and a register holds two neighbours of a row (or of a column, if it is transposed).

template <bool TRANSPOSED, bool IS_RIGHT, int SPAN>
TIR_INLINE void tir_load_fragment(u16* to, const u16* corner, int stride) {
  // Each lane gives a row of one of four 8 x 8 matrices, in the order in which mma.sync takes that operand's registers.
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int down = TRANSPOSED == IS_RIGHT ? first : second, across = TRANSPOSED == IS_RIGHT ? second : first;
  u32 pairs[4];
  tir_ldmatrix<TRANSPOSED>(pairs, tir_swizzle<SPAN, 1>(tir_shared_address(corner) + 2 * ((down * 8 + lane % 8) * stride + across * 8)));
#pragma unroll
  for (int at = 0; at < 4; ++at) to[2 * at] = (u16)pairs[at], to[2 * at + 1] = (u16)(pairs[at] >> 16);
}

template <bool IS_BF16>
TIR_INLINE void tir_mma_sync(f32* sums, const u16* left, const u16* right) {
  u32 a[4], b[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) a[at] = left[2 * at] | (u32)left[2 * at + 1] << 16, b[at] = right[2 * at] | (u32)right[2 * at + 1] << 16;
  tir_mma<IS_BF16>(sums, a, b[0], b[1]);
  tir_mma<IS_BF16>(sums + 4, a, b[2], b[3]);
}

// A wgmma operand with rows of 128 bytes and that swizzle. If k runs down the rows, panels are `panel_stride` elements apart.
TIR_INLINE u64 tir_descriptor(const u16* corner, int panel_stride = 8) {
  const u64 address = tir_shared_address(corner) & 0x3ffff, eight_rows = 1024, swizzle = 1;
  return address / 16 | (u64)(panel_stride / 8) << 16 | eight_rows / 16 << 32 | swizzle << 62;
}

// A ring of slots between the thread that issues TMA loads and the warps that read them. Each thread has its own cursor.
template <int STAGES>
struct tir_ring {
  u32 barriers, phase = 0;  // for each slot, one that says it is full; then one that says it is free
  int slot = 0, unreleased = -1, bytes = 0;

  __device__ tir_ring(u64* room, int warps) : barriers(tir_shared_address(room)) {
    for (int at = 0; at < STAGES && threadIdx.x == 0; ++at) tir_mbarrier_init(full(at), 1), tir_mbarrier_init(full(STAGES + at), warps);
  }
  __device__ u32 full(int at) const { return barriers + 8 * at; }
  __device__ void advance() {
    unreleased = slot;
    if (++slot == STAGES) slot = 0, phase ^= 1;
  }

  __device__ void acquire() { tir_mbarrier_wait(full(STAGES + slot), phase ^ 1), bytes = 0; }  // passes at once on the first lap
  template <class... Index>
  __device__ void load(void* to, const TensorMap* map, int size, Index... origin) {
    tir_tma_load(tir_shared_address(to), map, full(slot), (int)origin...), bytes += size;
  }
  __device__ void publish() { tir_mbarrier_expect(full(slot), bytes), advance(); }

  __device__ void wait() { tir_mbarrier_wait(full(slot), phase); }
  // Frees the slot before the current one. A thread that read it other than by wgmma needs a tir_fence_async first.
  __device__ void release() {
    __syncwarp();
    if (unreleased >= 0 && threadIdx.x % 32 == 0) tir_mbarrier_arrive(full(STAGES + unreleased));
    unreleased = -1;
  }
};
