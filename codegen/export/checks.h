/* What an exported function checks before it runs. */

enum { TIR_BAD_SIZES = -1, TIR_BAD_SCRATCH = -2, TIR_BAD_ARRAYS = -3, TIR_CUDA_FAILED = -4 };

typedef struct {
  const void* data;
  f64 bytes; /* a double, which cannot overflow */
  int alignment, is_written;
} tir_Array;

static int tir_check_arrays(const tir_Array* arrays, int count) {
  for (const tir_Array* one = arrays; one < arrays + count; ++one)
    if (!(one->bytes < 0x1p62)) return TIR_BAD_SIZES;
  for (const tir_Array* one = arrays; one < arrays + count; ++one) {
    const u64 start = (u64)one->data, end = start + (u64)one->bytes;
    if (start == end) continue;
    if (!start || start % one->alignment) return TIR_BAD_ARRAYS;
    for (const tir_Array* other = arrays; one->is_written && other < arrays + count; ++other)
      if (other != one && other->bytes > 0 && (u64)other->data < end && start < (u64)other->data + (u64)other->bytes)
        return TIR_BAD_ARRAYS;
  }
  return 0;
}

/* Temporaries start at cache lines. The caller's memory may start anywhere, so it needs some slack. */
static i64 tir_with_slack(f64 bytes) { return !(bytes < 0x1p52) ? (i64)TIR_BAD_SIZES : bytes > 0 ? (i64)bytes + 63 : 0; }
static char* tir_aligned(void* scratch) { return scratch ? (char*)scratch + (-(u64)scratch & 63) : (char*)0; }
