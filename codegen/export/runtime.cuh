// What the host's code calls, on the CUDA runtime. `tir_kernels` comes before it. Once one call has failed, the rest do nothing.

static thread_local struct {
  cudaStream_t stream;
  bool has_failed;
} tir_call;

#define TIR_CUDA(call) (tir_call.has_failed = tir_call.has_failed || (call))

// Sizes of scratch memory are doubles, which cannot overflow. Each temporary starts at a cache line.
static inline f64 tir_lines(f64 bytes) { return bytes < 0x1p52 ? (f64)(((i64)bytes + 63) & ~63) : bytes; }

static inline void tir_launch(int kernel, const i64* grid, const i64* block, i64 shared_bytes, void** args) {
  if (shared_bytes > 48 << 10)
    TIR_CUDA(cudaFuncSetAttribute(tir_kernels[kernel], cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes));
  TIR_CUDA(cudaLaunchKernel(tir_kernels[kernel], dim3(grid[0], grid[1], grid[2]), dim3(block[0], block[1], block[2]), args,
                            shared_bytes, tir_call.stream));
}

// The constants, on the current card. The first call on each card copies them there and waits, and the copy stays.
static inline const char* tir_on_card(const char* constants, i64 bytes) {
  enum { MOST_CARDS = 256 };
  static void* copies[MOST_CARDS];
  int card = 0;
  if (TIR_CUDA(cudaGetDevice(&card) || card >= MOST_CARDS)) return nullptr;
  void *first = __atomic_load_n(&copies[card], __ATOMIC_ACQUIRE), *copy = nullptr;
  if (first || !bytes) return (const char*)first;
  TIR_CUDA(cudaMalloc(&copy, bytes));
  TIR_CUDA(cudaMemcpyAsync(copy, constants, bytes, cudaMemcpyHostToDevice, tir_call.stream));
  TIR_CUDA(cudaStreamSynchronize(tir_call.stream));
  if (!tir_call.has_failed && __atomic_compare_exchange_n(&copies[card], &first, copy, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
    return (const char*)copy;
  if (copy) cudaFree(copy);  // the copy failed, or another thread was first
  return (const char*)first;
}

static inline void tir_clear_fault(int* fault) { TIR_CUDA(cudaMemsetAsync(fault, 0, sizeof(int), tir_call.stream)); }

static inline int tir_read_fault(int* fault) {
  int code = 0;
  TIR_CUDA(cudaMemcpyAsync(&code, fault, sizeof(int), cudaMemcpyDeviceToHost, tir_call.stream));
  TIR_CUDA(cudaStreamSynchronize(tir_call.stream));
  return code;
}

static __device__ __align__(16) u64 tir_zeros[2];

// The arrays have `rank` entries, innermost first. The driver refuses an extent of 0, and a single zero loads the same.
static inline void tir_tensor_map(TensorMap* map, const void* data, int element_bytes, int rank, const i64* extents,
                                  const i64* stride_bytes, const i64* box, int swizzle_bytes) {
  bool is_empty = false;
  for (int axis = 0; axis < rank; ++axis) is_empty |= extents[axis] == 0;
  cuuint64_t sizes[5], strides[5];
  cuuint32_t sides[5], steps[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; ++axis)
    sizes[axis] = is_empty ? 1 : extents[axis], strides[axis] = is_empty ? 16 : stride_bytes[axis], sides[axis] = box[axis];
  void *start = (void*)data, *encode = nullptr;
  if (is_empty) TIR_CUDA(cudaGetSymbolAddress(&start, tir_zeros));
  TIR_CUDA(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr) || !encode);
  // A load only moves bits.
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  TIR_CUDA(((decltype(&cuTensorMapEncodeTiled))encode)((CUtensorMap*)map, type, rank, start, sizes, strides + 1, sides, steps,
                                                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                                       CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}
