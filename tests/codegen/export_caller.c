/* Calls the kernels that test_export.py exports, as C or as C++. The command line includes their headers. */
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(test) \
  if (!(test)) return puts("failed: " #test), 1

int main(void) {
  float a[6] = {1, 2, 3, 4, 5, 6}, b[3] = {1, 10, 100}, c[2] = {0, 0};
  int64_t bytes = matmul_scratch_bytes(2, 3, 1);
  void* scratch = malloc(bytes);
  EXPECT(matmul_run(a, b, c, 2, 3, 1, scratch, bytes) == 0 && c[0] == 321 && c[1] == 654);
  EXPECT(matmul_run(a, b, c, 2, 3, 1, scratch, bytes - 1) == -2);
  EXPECT(matmul_run(a, b, c, 2, 3, 1, NULL, bytes) == -2);
  EXPECT(matmul_run(a, b, c, 2, -3, 1, scratch, bytes) == -1);
  EXPECT(matmul_run(a, b, a + 4, 2, 3, 1, scratch, bytes) == -3);
  EXPECT(matmul_run(a, NULL, c, 2, 3, 1, scratch, bytes) == -3);
  EXPECT(matmul_run(a, b, (float*)scratch, 2, 3, 1, scratch, bytes) == -3);
  EXPECT(c[0] == 321 && a[4] == 5);

  int64_t at[2] = {0, 2};
  EXPECT(gather_scratch_bytes(3, 2) <= bytes && gather_scratch_bytes(3, 1) == -1);
  EXPECT(gather_scratch_bytes(3, (int64_t)1 << 60) == -1);
  EXPECT(gather_run(b, at, 2, c, 3, 2, scratch, bytes) == 0 && c[0] == 200 && c[1] == 2);
  EXPECT(gather_run(b, at, 2, c, 3, 1, scratch, bytes) == -1);
  EXPECT(gather_run(b, at, 2, c, 2, 2, scratch, bytes) == 1);
  EXPECT(gather_run(NULL, NULL, 2, NULL, 0, 0, NULL, 0) == 0);

  double values[4] = {1, 2, 3, 4};
  EXPECT(template_scratch_bytes() == 0 && template_run(values, NULL, 0) == 0 && values[3] == 8);
  free(scratch);
  return puts("all as expected") < 0;
}
