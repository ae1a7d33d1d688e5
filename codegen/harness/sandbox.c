/* Runs a kernel once in a process of its own, with guard pages around its buffers and poison in its temporaries.
 *
 * Usage: sandbox LIBRARY. All numbers are 64-bit.
 * Input:  whether buffers end at a guard page (else they start at one); the number of sizes, and each; the number of
 *         arguments (constants included), and for each its bytes, whether it is written, and its contents.
 * Output: the kernel's status, then the contents of each written argument.
 * If it touches a guard page or writes an input, the exit status is 3, and the output is the argument's number (one past
 * the last for the scratch memory, -1 for anything else) and the offset in bytes.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GUARD = 64 << 20, POISON = 0xff, STRAYED = 3 }; /* the poison is NaN in every float type */

static int64_t count, *lengths;
static char** buffers;

static void require(int holds, const char* what) {
  if (!holds) fprintf(stderr, "%s\n", what), exit(2);
}

static int64_t number(void) {
  int64_t value;
  require(fread(&value, sizeof value, 1, stdin) == 1, "the input ends early");
  return value;
}

static size_t whole_pages(size_t bytes) { return (bytes + getpagesize() - 1) / getpagesize() * getpagesize(); }

static char* guarded(size_t bytes, int at_end) {
  char* start = mmap(NULL, whole_pages(bytes) + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "out of memory");
  start += GUARD;
  if (bytes) require(!mprotect(start, whole_pages(bytes), PROT_READ | PROT_WRITE), "out of memory"); /* QEMU refuses 0 bytes */
  memset(start, POISON, whole_pages(bytes));
  return at_end ? start + whole_pages(bytes) - bytes : start;
}

static void report(int signal, siginfo_t* info, void* context) {
  int64_t place[2] = {-1, 0};
  for (int64_t at = 0; at <= count; ++at) {
    const int64_t offset = (intptr_t)info->si_addr - (intptr_t)buffers[at];
    if (offset > -GUARD && offset < lengths[at] + GUARD) place[0] = at, place[1] = offset;
  }
  (void)signal, (void)context;
  _exit(write(STDOUT_FILENO, place, sizeof place) > 0 ? STRAYED : 2);
}

__attribute__((noinline)) static void poison_stack(void) {
  char below[256 << 10];
  memset(below, POISON, sizeof below);
  __asm__ volatile("" : : "r"(below) : "memory");
}

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  require(library != NULL, argc == 2 && !library ? dlerror() : "usage: sandbox LIBRARY");
  int (*entry)(char* const*, const int64_t*, char*) = dlsym(library, "tir_entry");
  double (*scratch_bytes)(const int64_t*) = dlsym(library, "tir_scratch_bytes");

  const int64_t at_end = number(), size_count = number();
  int64_t sizes[size_count + 1];
  for (int64_t at = 0; at < size_count; ++at) sizes[at] = number();
  count = number();
  int64_t is_written[count + 1], own_lengths[count + 1];
  char* own_buffers[count + 1];
  lengths = own_lengths, buffers = own_buffers;
  for (int64_t at = 0; at < count; ++at) {
    lengths[at] = number(), is_written[at] = number(), buffers[at] = guarded(lengths[at], at_end);
    require((int64_t)fread(buffers[at], 1, lengths[at], stdin) == lengths[at], "the input ends early");
    if (!is_written[at]) mprotect(buffers[at] - (uintptr_t)buffers[at] % getpagesize(), whole_pages(lengths[at]), PROT_READ);
  }
  require(scratch_bytes(sizes) < 0x1p47, "out of memory");
  buffers[count] = guarded(lengths[count] = (int64_t)scratch_bytes(sizes), at_end);

  const struct sigaction on_fault = {.sa_sigaction = report, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &on_fault, NULL), sigaction(SIGBUS, &on_fault, NULL);
  poison_stack();
  const int64_t status = entry(buffers, sizes, buffers[count]);
  fwrite(&status, sizeof status, 1, stdout);
  for (int64_t at = 0; at < count; ++at)
    if (is_written[at]) fwrite(buffers[at], 1, lengths[at], stdout);
  return 0;
}
