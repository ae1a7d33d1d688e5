#pragma once
#define TIR_INLINE static __device__ __forceinline__
#define TIR_MATH(name) name
#include "../c/scalars.h"
#ifndef TIR_EMULATED
#include "ptx.cuh"
#endif
