// A module that is profiled, or that uses TMA, is compiled with -fsanitize=thread, for which the compiler puts a call before each
// load and store. It is linked with these functions in place of the sanitizer's.
#pragma once

#include "calls.h"

#define TIR_REPORT(access, bytes) tir_watch(pointer, bytes), tir_count(tir_Access::access, pointer, bytes, __builtin_return_address(0))
#define TIR_SIZE(prefix, bytes)                                             \
  void __tsan_##prefix##read##bytes(void* pointer) { TIR_REPORT(load, bytes); } \
  void __tsan_##prefix##write##bytes(void* pointer) { TIR_REPORT(store, bytes); }
#define TIR_SIZES(prefix) TIR_SIZE(prefix, 1) TIR_SIZE(prefix, 2) TIR_SIZE(prefix, 4) TIR_SIZE(prefix, 8) TIR_SIZE(prefix, 16)

extern "C" {
TIR_SIZES()
TIR_SIZES(unaligned_)
void __tsan_read_range(void* pointer, __SIZE_TYPE__ bytes) { TIR_REPORT(load, bytes); }
void __tsan_write_range(void* pointer, __SIZE_TYPE__ bytes) { TIR_REPORT(store, bytes); }

void* __tsan_memcpy(void* to, const void* from, __SIZE_TYPE__ bytes) { return __builtin_memcpy(to, from, bytes); }
void* __tsan_memmove(void* to, const void* from, __SIZE_TYPE__ bytes) { return __builtin_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int byte, __SIZE_TYPE__ bytes) { return __builtin_memset(to, byte, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
