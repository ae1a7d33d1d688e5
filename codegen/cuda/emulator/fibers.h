// Stacks, and switching between them without a system call.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <vector>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__ 1
#endif
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

// Pushes the registers that a callee must keep, exchanges the stack pointer, and pops those of the other side.
extern "C" __attribute__((visibility("hidden"))) void tir_swap_stacks(void** save, void* load) asm("tir_swap_stacks");
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(.text
tir_swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(.text
.p2align 2
tir_swap_stacks:
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp d14, d15, [sp, #144]
  ldp d12, d13, [sp, #128]
  ldp d10, d11, [sp, #112]
  ldp d8, d9, [sp, #96]
  ldp x29, x30, [sp, #80]
  ldp x27, x28, [sp, #64]
  ldp x25, x26, [sp, #48]
  ldp x23, x24, [sp, #32]
  ldp x21, x22, [sp, #16]
  ldp x19, x20, [sp], #160
  ret
)");
#else
#error "the CUDA emulator runs on x86-64 and AArch64 only"
#endif

namespace emulator {

// A thread of the card has at most 512 KiB of local memory.
constexpr size_t STACK_BYTES = 640 << 10, GUARD_BYTES = 64 << 10;

struct Fiber {
  void* top = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;

  // `entry` calls `land` first, and never returns.
  void prepare(char* memory, void (*entry)()) {
    void** frame = (void**)(memory + STACK_BYTES) - FRAME_WORDS;
    std::memset(frame, 0, FRAME_WORDS * sizeof(void*));
    frame[RETURN_WORD] = (void*)entry;
    top = frame, stack = memory, stack_bytes = STACK_BYTES;
  }

#ifdef __SANITIZE_ADDRESS__
  static void land(Fiber& from, void* frames = nullptr) {
    __sanitizer_finish_switch_fiber(frames, &from.stack, &from.stack_bytes);
  }
  void switch_to(Fiber& other, bool is_final = false) {
    void* frames = nullptr;
    if (is_final) __asan_handle_no_return();
    __sanitizer_start_switch_fiber(is_final ? nullptr : &frames, other.stack, other.stack_bytes);
    tir_swap_stacks(&top, other.top);
    land(other, frames);
  }
#else
  static void land(Fiber&) {}
  void switch_to(Fiber& other, bool = false) { tir_swap_stacks(&top, other.top); }
#endif
};

// A thread takes a stack when it first runs, so threads that never wait all use the same one.
class Stacks {
  std::vector<char*> all, spare;

 public:
  char* take() {
    if (spare.empty()) {
      void* mapped = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (mapped == MAP_FAILED) return nullptr;
      all.push_back((char*)mapped + GUARD_BYTES);
      return mprotect(all.back(), STACK_BYTES, PROT_READ | PROT_WRITE) ? nullptr : all.back();
    }
    char* stack = spare.back();
    spare.pop_back();
    return stack;
  }
  void give_back(const void* stack) { spare.push_back((char*)stack); }
  ~Stacks() {
    for (char* stack : all) {
#ifdef __SANITIZE_ADDRESS__
      __asan_unpoison_memory_region(stack, STACK_BYTES);
#endif
      munmap(stack - GUARD_BYTES, GUARD_BYTES + STACK_BYTES);
    }
  }
};

}  // namespace emulator
