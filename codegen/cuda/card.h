/* The functions of host.h on a card. They call the driver through the pointers that loaded.py looks up, so nothing is linked. */
#pragma once

/* A module on one card. loaded.py fills it, in this order. */
typedef struct {
  int (*cuCtxPushCurrent)(void* context);
  int (*cuCtxPopCurrent)(void** context);
  int (*cuLaunchKernel)(void* kernel, u32, u32, u32, u32, u32, u32, u32 shared_bytes, void* stream, void** args, void** extra);
  int (*cuTensorMapEncodeTiled)(TensorMap* map, int type, u32 rank, const void* data, const u64* extents, const u64* strides,
                                const u32* box, const u32* steps, int interleave, int swizzle, int promotion, int fill);
  int (*cuMemsetD8Async)(void* to, unsigned char byte, u64 count, void* stream);
  int (*cuMemcpyDtoHAsync)(void* to, const void* from, u64 count, void* stream);
  int (*cuStreamSynchronize)(void* stream);
  void* context;
  const void* zeros; /* 16 bytes, if the module has tensor maps */
  void* kernels[];
} tir_Card;

typedef struct {
  const char* function; /* of the driver */
  i64 error;
  i64 kernel, grid[3], block[3], shared_bytes; /* if it was a launch */
} tir_Failure;

static _Thread_local struct {
  const tir_Card* card;
  void* stream;
  tir_Failure failure;
} tir_call;

/* Once one call has failed, the rest do nothing. */
#define TIR_DRIVER(name, ...) \
  if (!tir_call.failure.error) tir_call.failure.function = #name, tir_call.failure.error = tir_call.card->name(__VA_ARGS__)

TIR_INLINE void tir_launch(int kernel, const i64* grid, const i64* block, i64 shared_bytes, void** args) {
  if (tir_call.failure.error) return;
  tir_call.failure = (tir_Failure){0, 0, kernel, {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes};
  TIR_DRIVER(cuLaunchKernel, tir_call.card->kernels[kernel], grid[0], grid[1], grid[2], block[0], block[1], block[2],
             shared_bytes, tir_call.stream, args, 0);
}

TIR_INLINE void tir_clear_fault(int* fault) { TIR_DRIVER(cuMemsetD8Async, fault, 0, sizeof(int), tir_call.stream); }

TIR_INLINE int tir_read_fault(int* fault) {
  int code = 0;
  TIR_DRIVER(cuMemcpyDtoHAsync, &code, fault, sizeof(int), tir_call.stream);
  TIR_DRIVER(cuStreamSynchronize, tir_call.stream);
  return code;
}

/* All that a tensor map depends on. It has no padding, so its bytes can be compared. */
typedef struct {
  const void* data;
  u64 extents[5], strides[5];
  u32 box[5], rank, type, swizzle;
} tir_Tensor;

/* Each thread keeps the last maps that it has encoded. */
TIR_INLINE void tir_encode(TensorMap* map, const tir_Tensor* tensor) {
  enum { KEPT = 64, PROMOTE_256_BYTES = 3 };
  static _Thread_local struct { tir_Tensor tensor; char map[sizeof(TensorMap)]; } kept[KEPT];
  static _Thread_local u32 oldest;
  for (int at = 0; at < KEPT; ++at) {
    if (kept[at].tensor.data != tensor->data || __builtin_memcmp(&kept[at].tensor, tensor, sizeof *tensor)) continue;
    __builtin_memcpy(map, kept[at].map, sizeof *map);
    return;
  }
  const u32 steps[] = {1, 1, 1, 1, 1};
  TIR_DRIVER(cuTensorMapEncodeTiled, map, tensor->type, tensor->rank, tensor->data, tensor->extents, tensor->strides + 1,
             tensor->box, steps, 0, tensor->swizzle, PROMOTE_256_BYTES, 0);
  if (tir_call.failure.error) return;
  kept[oldest].tensor = *tensor;
  __builtin_memcpy(kept[oldest].map, map, sizeof *map);
  oldest = (oldest + 1) % KEPT;
}

TIR_INLINE void tir_tensor_map(TensorMap* map, const void* data, int element_bytes, int rank, const i64* extents,
                               const i64* stride_bytes, const i64* box, int swizzle_bytes) {
  /* The driver refuses an extent of 0, and a single zero loads the same. */
  int is_empty = 0;
  for (int axis = 0; axis < rank; ++axis) is_empty |= extents[axis] == 0;
  tir_Tensor tensor = {.data = is_empty ? tir_call.card->zeros : data, .rank = rank};
  tensor.type = element_bytes / 2; /* UINT8 is 0, UINT16 1, UINT32 2 and UINT64 4; a copy only moves bits */
  tensor.swizzle = swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
  for (int axis = 0; axis < rank; ++axis) {
    tensor.extents[axis] = is_empty ? 1 : extents[axis];
    tensor.strides[axis] = is_empty ? 16 : stride_bytes[axis];
    tensor.box[axis] = box[axis];
  }
  tir_encode(map, &tensor);
}

TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch);

/* One call, as a single argument, because ctypes takes its time over each. */
typedef struct {
  const tir_Card* card;
  void* stream;
  char* scratch;
  i64 argument_count;
  void* words[]; /* the arguments, and then the sizes */
} tir_Request;

/* Returns the status of `tir_entry`, or -4 if the driver failed. `tir_failure` then says how. */
TIR_EXPORT int tir_run(const tir_Request* request) {
  tir_call.card = request->card, tir_call.stream = request->stream, tir_call.failure.error = 0;
  TIR_DRIVER(cuCtxPushCurrent, request->card->context);
  if (tir_call.failure.error) return -4;
  const int status = tir_entry(request->words, (const i64*)(request->words + request->argument_count), request->scratch);
  void* context;
  request->card->cuCtxPopCurrent(&context);
  return tir_call.failure.error ? -4 : status;
}

TIR_EXPORT const tir_Failure* tir_failure(void) { return &tir_call.failure; }
