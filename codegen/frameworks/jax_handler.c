/* Lets XLA call one kernel, through its foreign function interface.
 *
 * jax_function.py compiles a copy for each kernel, and fills in `tir_kernel`. A call has one attribute, the sizes.
 */
#include <stdint.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

enum { NO_MEMORY = -2, ALIGNMENT = 4096 }; /* as in runner.py and jax_function.py */

struct {
  int (*entry)(void* const*, const int64_t*, char*);
  double (*scratch_bytes)(const int64_t*);
  int64_t parameters, constants;
  const int64_t* places; /* of each parameter: n for operand n, and -1 - n for result n; then the constants' addresses */
  const char* const* failures; /* the message for each status */
} tir_kernel;

static XLA_FFI_Error* failure(const XLA_FFI_CallFrame* frame, int status) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, tir_kernel.failures[status]};
  error.errc = XLA_FFI_Error_Code_INVALID_ARGUMENT;
  return frame->api->XLA_FFI_Error_Create(&error);
}

XLA_FFI_Error* tir_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* about = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    about->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    about->traits = 0;
    return NULL;
  }
  void* arguments[tir_kernel.parameters + tir_kernel.constants];
  for (int64_t at = 0; at < tir_kernel.parameters + tir_kernel.constants; ++at) {
    const int64_t place = tir_kernel.places[at];
    if (at >= tir_kernel.parameters) {
      arguments[at] = (void*)place;
    } else {
      arguments[at] = ((XLA_FFI_Buffer*)(place >= 0 ? frame->args.args[place] : frame->rets.rets[-1 - place]))->data;
    }
  }
  const int64_t* sizes = ((const XLA_FFI_Array*)frame->attrs.attrs[0])->data;
  /* The last result is scratch memory, which XLA plans with its own temporaries. Its size was worked out on another thread,
   * for which OpenMP may have had fewer workers. */
  const XLA_FFI_Buffer* spare = frame->rets.rets[frame->rets.size - 1];
  const double needed = tir_kernel.scratch_bytes(sizes);
  const int is_enough = !needed || needed + ALIGNMENT <= spare->dims[0];
  char* own = is_enough ? NULL : malloc((size_t)needed + ALIGNMENT);
  if (!is_enough && !own) return failure(frame, NO_MEMORY);
  const uintptr_t start = (uintptr_t)(own ? own : spare->data);
  const int status = tir_kernel.entry(arguments, sizes, (char*)((start + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT));
  free(own);
  return status ? failure(frame, status) : NULL;
}
