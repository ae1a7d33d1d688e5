// The part of the CUDA runtime that an exported kernel uses, on the emulator. A call fails if it is not as CUDA asks.
#include <stdint.h>

#define __host__
#define MOCK_STREAM ((void*)7)

typedef void* cudaStream_t;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
struct CUtensorMap;
struct dim3 {
  i64 sides[3];
  dim3(u32 x, u32 y, u32 z) : sides{x, y, z} {}
};
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaEnableDefault };
enum { CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
enum CUtensorMapDataType {
  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1,
  CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2,
  CU_TENSOR_MAP_DATA_TYPE_UINT32 = 4,
  CU_TENSOR_MAP_DATA_TYPE_UINT64 = 8,
};
enum CUtensorMapSwizzle {
  CU_TENSOR_MAP_SWIZZLE_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_32B = 32,
  CU_TENSOR_MAP_SWIZZLE_64B = 64,
  CU_TENSOR_MAP_SWIZZLE_128B = 128,
};

static const void* const* mock_kernels();
static const void* mock_allowed;  // the kernel that last asked for more shared memory

static int cudaFuncSetAttribute(const void* kernel, int, int) { return mock_allowed = kernel, 0; }

static int cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, i64 shared_bytes, cudaStream_t stream) {
  if (stream != MOCK_STREAM || (shared_bytes > 48 << 10 && kernel != mock_allowed)) return 1;
  int number = 0;
  while (mock_kernels()[number] != kernel) ++number;
  return tir_launch(number, grid.sides, block.sides, shared_bytes, args), 0;
}

static int cudaMemsetAsync(void* to, int byte, u64 size, cudaStream_t stream) {
  return __builtin_memset(to, byte, size), stream != MOCK_STREAM;
}
static int cudaMemcpyAsync(void* to, const void* from, u64 size, int, cudaStream_t stream) {
  return __builtin_memcpy(to, from, size), stream != MOCK_STREAM;
}
// There is room for one copy of the constants.
static int cudaMalloc(void** memory, u64 size) {
  alignas(256) static char room[256];
  static bool is_taken;
  if (is_taken || size > sizeof room) return 1;
  return *memory = room, is_taken = true, 0;
}
static int cudaFree(void*) { return 0; }
static int cudaGetDevice(int* card) { return *card = 0; }
static int cudaStreamSynchronize(cudaStream_t stream) { return stream != MOCK_STREAM; }
static int cudaGetSymbolAddress(void** address, void* symbol) { return *address = symbol, 0; }

static int cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, int rank, void* data, const cuuint64_t* sizes,
                                  const cuuint64_t* strides, const cuuint32_t* sides, const cuuint32_t*, int,
                                  CUtensorMapSwizzle swizzle, int, int) {
  i64 extents[5], stride_bytes[5], box[5];
  for (int axis = 0; axis < rank; ++axis) {
    if (!sizes[axis]) return 1;
    extents[axis] = sizes[axis], stride_bytes[axis] = axis ? strides[axis - 1] : (i64)type, box[axis] = sides[axis];
  }
  return tir_tensor_map((TensorMap*)map, data, type, rank, extents, stride_bytes, box, swizzle), 0;
}

static int cudaGetDriverEntryPointByVersion(const char*, void** function, int, int, void*) {
  return *function = (void*)cuTensorMapEncodeTiled, 0;
}
