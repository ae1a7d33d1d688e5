#pragma once
#define TIR_INLINE static __device__ __forceinline__
#define TIR_MATH(name) name
// scalars.h passes an int, for which CUDA's own overloads are ambiguous.
TIR_INLINE double copysign(int size, double sign) { return copysign((double)size, sign); }
#include "../c/scalars.h"
#ifndef TIR_EMULATED
#include "ptx.cuh"
#endif
