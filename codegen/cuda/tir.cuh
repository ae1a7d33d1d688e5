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
TIR_INLINE i32 tir_swizzle(u32 index) {
  return SPAN ? index ^ index / (128 / BYTES) % (SPAN ? SPAN / 16 : 1) * (16 / BYTES) : index;
}

// The shared address of an element that lies `offset` after a `base` at which the swizzle's pattern starts.
template <int SPAN, class T>
TIR_INLINE u32 tir_swizzled_address(const T* base, int offset) {
  return tir_shared_address(base) + tir_swizzle<SPAN, 1>(offset * (int)sizeof(T));
}

template <int SPAN, class T>
TIR_INLINE void tir_copy_async(T* base, int offset, const T* from, int count) {
  tir_cp_async(tir_swizzled_address<SPAN>(base, offset), from, count * (int)sizeof(T));
}

template <class... Index>
TIR_INLINE void tir_store_box(const void* from, const TensorMap* map, Index... origin) {
  tir_tma_store(tir_shared_address(from), map, (int)origin...);
}

// Tensor cores. An operand's fragment has 16 rows of 32 bytes, and a register holds neighbours in a row (or in a column, if
// the fragment is transposed).

template <bool TRANSPOSED, bool IS_RIGHT, int SPAN, class T>
TIR_INLINE void tir_load_fragment(T* to, const T* base, int offset, int stride) {
  // Each lane gives a row of one of four matrices of 8 x 16 bytes, in the order in which mma.sync takes that operand's registers.
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int down = TRANSPOSED == IS_RIGHT ? first : second, across = TRANSPOSED == IS_RIGHT ? second : first;
  offset += (down * 8 + lane % 8) * stride + across * (16 / (int)sizeof(T));
  u32 words[4];
  tir_ldmatrix<TRANSPOSED>(words, tir_swizzled_address<SPAN>(base, offset));
  tir_copy_bytes(to, words, sizeof words);
}

// TYPES are the flags of tir_mma.
template <bool... TYPES, class Sum, class Left, class Right>
TIR_INLINE void tir_mma_sync(Sum* sums, const Left* left, const Right* right) {
  u32 a[4], b[4];
  tir_copy_bytes(a, left, sizeof a), tir_copy_bytes(b, right, sizeof b);
  tir_mma<TYPES...>(sums, a, b[0], b[1]);
  tir_mma<TYPES...>(sums + 4, a, b[2], b[3]);
}

// A wgmma operand with rows of 128 bytes and that swizzle. If k runs down the rows, panels are `panel_stride` halves apart.
TIR_INLINE u64 tir_descriptor(const void* corner, int panel_stride = 8) {
  // With the mask on the start of shared memory, and 32 bits for the rest, a loop only adds to one word.
  const u32 start = tir_shared_address(tir_shared_memory()), offset = tir_shared_address(corner) - start;
  const u32 low = (start & 0x3ffff) / 16 + (panel_stride / 8 << 16) + offset / 16;
  const u64 eight_rows = 1024, swizzle = 1;
  return low | eight_rows / 16 << 32 | swizzle << 62;
}

// A ring of slots between the thread that issues TMA loads and the warps that read them. Each thread has its own cursor.
// If the BLOCKS of a cluster share it, a slot is free only when the warps of all of them have released it.
template <int STAGES, int BLOCKS = 1>
struct tir_ring {
  u32 barriers, phase = 0;  // for each slot, one that says it is full; then one that says it is free
  int slot = 0, unreleased = -1, bytes = 0;
  u32 multicasts = 0;

  __device__ tir_ring(u64* room, int warps) : barriers(tir_shared_address(room)) {
    for (int at = 0; at < STAGES && threadIdx.x == 0; ++at)
      tir_mbarrier_init(full(at), 1), tir_mbarrier_init(full(STAGES + at), BLOCKS * warps);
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
  template <class... Index>
  __device__ void multicast(void* to, const TensorMap* map, int size, Index... origin) {  // the blocks take turns
    if (multicasts++ % BLOCKS == blockIdx.x % BLOCKS) tir_tma_load<BLOCKS>(tir_shared_address(to), map, full(slot), (int)origin...);
    bytes += size;
  }
  __device__ void publish() { tir_mbarrier_expect(full(slot), bytes), advance(); }

  __device__ void wait() { tir_mbarrier_wait(full(slot), phase); }
  // Frees the slot before the current one. A thread that read it other than by wgmma needs a tir_fence_async first.
  __device__ void release() {
    __syncwarp();
    if (unreleased >= 0 && threadIdx.x % 32 < BLOCKS) {
      if constexpr (BLOCKS > 1) tir_mbarrier_arrive_in(threadIdx.x % 32, full(STAGES + unreleased));
      else tir_mbarrier_arrive(full(STAGES + unreleased));
    }
    unreleased = -1;
  }
};
