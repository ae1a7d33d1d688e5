#include <cuda.h>  // for the types of tensor maps; the driver's library is not linked
#include <cuda_runtime.h>

#include "prelude.h"
#ifdef __NVCC__
#pragma nv_diag_suppress 177, 550  // a name is never used
#endif

// The host's code uses the scalar operators too.
#define TIR_INLINE static __host__ __device__ inline
#define TIR_MATH(name) name
#include "../c/scalars.h"
#undef TIR_INLINE
#undef TIR_MATH
