/* Calls kernels from Python in about a microsecond.
 *
 * All checking is in Python. Once that has accepted some arguments, it files a plan under a key made of their types and
 * shapes, and `call` runs later arguments with the same key at once. Only Python's stable ABI is used, and it is declared
 * here, so that no Python headers are needed.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/types.h>

typedef struct Object Object;
typedef struct {
  char* data;
  Object* owner;
  ssize_t bytes, itemsize;
  int readonly, rank;
  char* format;
  ssize_t *shape, *strides, *suboffsets;
  void* internal;
} View; /* Py_buffer */
typedef struct {
  const char* name;
  Object* (*function)(Object*, Object* const*, ssize_t);
  int flags;
  const char* doc;
} Method; /* PyMethodDef */
enum { FASTCALL = 0x80, FORMAT = 0x4, C_CONTIGUOUS = 0x38 };

extern Object PyFloat_Type, PyLong_Type, PyBytes_Type;
int PyObject_GetBuffer(Object*, View*, int);
void PyBuffer_Release(View*), PyErr_Clear(void), Py_IncRef(Object*), Py_DecRef(Object*), PyEval_RestoreThread(void*);
void* PyEval_SaveThread(void);
char* PyBytes_AsString(Object*);
double PyFloat_AsDouble(Object*);
long long PyLong_AsLongLongAndOverflow(Object*, int*);
Object *PyObject_Type(Object*), *PyLong_FromLong(long), *PyBytes_FromStringAndSize(const char*, ssize_t);
Object *PyDict_GetItem(Object*, Object*), *PyTuple_GetItem(Object*, ssize_t), *PyCFunction_NewEx(Method*, Object*, Object*);

/* A status is 0, the code of a failed check, or one of these. runner.py has the same numbers. */
enum { UNUSUAL = -1, NO_MEMORY = -2 };
enum { INPUT, OUTPUT, F32, F64, I32, I64 };
enum { MOST_ARGUMENTS = 32, KEY_WORDS = 256, HUGE_PAGE = 2 << 20, MOST_KEPT = 256 << 20 };

typedef struct {
  int (*entry)(void* const*, const int64_t*, char*);
  double (*scratch_bytes)(const int64_t*);
  void* const* constants;
  int64_t constant_count;
  int64_t words[]; /* each argument's kind, then the sizes */
} Plan;

/* One block of scratch memory is kept between calls, as fresh pages cost more than a small kernel. The GIL guards it. */
static struct Scratch { char* data; size_t bytes; } spare;

static long launch(const Plan* plan, void* const* pointers, ssize_t count) {
  const int64_t* sizes = plan->words + count;
  const double needed = plan->scratch_bytes(sizes);
  if (!(needed < 0x1p47)) return NO_MEMORY;
  struct Scratch own = {0};
  if (needed > spare.bytes) {
    const size_t unit = needed > HUGE_PAGE / 8 ? HUGE_PAGE : 4096;
    own.bytes = ((size_t)needed + unit - 1) / unit * unit;
    if (!(own.data = aligned_alloc(unit, own.bytes))) return NO_MEMORY;
#ifdef MADV_HUGEPAGE
    if (unit == HUGE_PAGE) madvise(own.data, own.bytes, MADV_HUGEPAGE); /* contiguous panels spread evenly over a cache */
#endif
  } else if (needed > 0) {
    own = spare, spare = (struct Scratch){0};
  }
  void* with_constants[count + plan->constant_count + 1];
  if (plan->constant_count) {
    memcpy(with_constants, pointers, count * sizeof(void*));
    memcpy(with_constants + count, plan->constants, plan->constant_count * sizeof(void*));
    pointers = with_constants;
  }
  void* thread = PyEval_SaveThread();
  const long status = plan->entry(pointers, sizes, own.data);
  PyEval_RestoreThread(thread);
  if (own.bytes > spare.bytes && own.bytes <= MOST_KEPT) {
    const struct Scratch smaller = spare;
    spare = own, own = smaller;
  }
  free(own.data);
  return status;
}

static Object* type_of(Object* object) {
  Object* type = PyObject_Type(object);
  Py_DecRef(type);
  return type;
}

static long check_and_launch(const Plan* plan, Object* const* args, const View* views, ssize_t count) {
  union { float f32; double f64; int32_t i32; int64_t i64; } scalars[MOST_ARGUMENTS];
  void* pointers[MOST_ARGUMENTS];
  for (ssize_t at = 0; at < count; ++at) {
    const View* view = &views[at];
    const int64_t kind = plan->words[at];
    pointers[at] = kind <= OUTPUT ? (void*)view->data : &scalars[at];
    if (kind == F32) scalars[at].f32 = (float)PyFloat_AsDouble(args[at]);
    if (kind == F64) scalars[at].f64 = PyFloat_AsDouble(args[at]);
    if (kind == I32 || kind == I64) {
      int overflows;
      const int64_t value = scalars[at].i64 = PyLong_AsLongLongAndOverflow(args[at], &overflows);
      if (overflows || (kind == I32 && (scalars[at].i32 = (int32_t)value) != value)) return UNUSUAL;
    }
    if (kind <= OUTPUT && (uintptr_t)view->data & (view->itemsize - 1)) return UNUSUAL;
    for (const View* other = views; kind == OUTPUT && other < views + count; ++other)
      if (other != view && other->data < view->data + view->bytes && view->data < other->data + other->bytes) return UNUSUAL;
  }
  return launch(plan, pointers, count);
}

/* `self` is (plans, numpy.ndarray). Returns a status; or the key, if nothing is filed under it; or what is, if not a plan. */
static Object* call(Object* self, Object* const* args, ssize_t count) {
  View views[MOST_ARGUMENTS];
  int64_t key[KEY_WORDS];
  ssize_t seen = 0, words = 0;
  for (; seen < count && count <= MOST_ARGUMENTS; ++seen) {
    View* view = memset(&views[seen], 0, sizeof(View));
    Object* type = type_of(args[seen]);
    if (type == PyTuple_GetItem(self, 1)) {
      if (PyObject_GetBuffer(args[seen], view, C_CONTIGUOUS | FORMAT)) {
        PyErr_Clear();
        break;
      }
      if (words + view->rank + 2 + MOST_ARGUMENTS > KEY_WORDS || strlen(view->format) > 7) {
        PyBuffer_Release(view);
        break;
      }
      key[words++] = view->rank * 2 + view->readonly;
      strncpy((char*)&key[words++], view->format, 8);
      for (int axis = 0; axis < view->rank; ++axis) key[words++] = view->shape[axis];
    } else if (type == &PyFloat_Type || type == &PyLong_Type) {
      key[words++] = type == &PyFloat_Type ? -1 : -2;
    } else {
      break;
    }
  }
  Object* result = seen < count ? PyLong_FromLong(UNUSUAL) : PyBytes_FromStringAndSize((char*)key, words * 8);
  Object* filed = result && seen == count ? PyDict_GetItem(PyTuple_GetItem(self, 0), result) : NULL;
  if (filed) {
    Py_DecRef(result);
    Py_IncRef(result = filed); /* another thread may empty the table while this one runs */
    if (type_of(filed) == &PyBytes_Type) {
      result = PyLong_FromLong(check_and_launch((const Plan*)PyBytes_AsString(filed), args, views, count));
      Py_DecRef(filed);
    }
  }
  while (seen--) PyBuffer_Release(&views[seen]);
  return result;
}

Object* tir_bind(Object* self) {
  static Method method = {"call", call, FASTCALL, NULL};
  return PyCFunction_NewEx(&method, self, NULL);
}

/* For arguments that Python has checked and made contiguous. */
long tir_launch(const Plan* plan, void* const* pointers, ssize_t count) { return launch(plan, pointers, count); }
