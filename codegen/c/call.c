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

/* DLPack's tensor, and the table of functions by which a library gives one without a capsule for each. */
typedef struct {
  char* data;
  int32_t device_type, device, rank;
  uint8_t kind, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t offset;
} Tensor;
typedef struct {
  uint32_t major, minor;
  void* unused[4];
  int (*view)(Object*, Tensor*);
} Exchange;
enum { CPU = 1 };

extern Object PyFloat_Type, PyLong_Type;
int PyObject_GetBuffer(Object*, View*, int);
void PyBuffer_Release(View*), PyErr_Clear(void), Py_IncRef(Object*), Py_DecRef(Object*), PyEval_RestoreThread(void*);
void* PyEval_SaveThread(void);
char* PyBytes_AsString(Object*);
double PyFloat_AsDouble(Object*);
long long PyLong_AsLongLongAndOverflow(Object*, int*);
Object *PyObject_Type(Object*), *PyLong_FromLong(long), *PyBytes_FromStringAndSize(const char*, ssize_t);
Object *PyDict_GetItem(Object*, Object*), *PyTuple_GetItem(Object*, ssize_t), *PyCFunction_NewEx(Method*, Object*, Object*);
Object *PyObject_CallNoArgs(Object*), *PyObject_CallFunctionObjArgs(Object*, ...), *PyList_New(ssize_t), *PyTuple_Pack(ssize_t, ...);
Object* PyList_AsTuple(Object*);
ssize_t PyTuple_Size(Object*);
int PyObject_IsTrue(Object*), PyList_SetItem(Object*, ssize_t, Object*);
void* PyCapsule_GetPointer(Object*, const char*);

/* A status is 0, the code of a failed check, or one of these. runner.py has the same numbers. */
enum { UNUSUAL = -1, NO_MEMORY = -2 };
enum { INPUT, OUTPUT, F32, F64, I32, I64 };
enum { MOST_ARGUMENTS = 2048, MOST_RANK = 12, HUGE_PAGE = 2 << 20, MOST_KEPT = 256 << 20 };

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

/* What runner.py has told of the frameworks that calls have used so far. */
static Object* jax_array;
static struct {
  Object *tensor, *parameter, *requires_grad, *is_neg, *is_grad_enabled, *increment_version;
  const Exchange* exchange;
} torch;

void tir_know_jax(Object* type) { Py_IncRef(jax_array = type); }

void tir_know_torch(Object* all) {
  Py_IncRef(all);
  torch.tensor = PyTuple_GetItem(all, 0), torch.parameter = PyTuple_GetItem(all, 1);
  torch.requires_grad = PyTuple_GetItem(all, 2), torch.is_neg = PyTuple_GetItem(all, 3);
  torch.is_grad_enabled = PyTuple_GetItem(all, 4), torch.increment_version = PyTuple_GetItem(all, 5);
  torch.exchange = PyCapsule_GetPointer(PyTuple_GetItem(all, 6), "dlpack_exchange_api");
}

/* Takes the result of a call. An exception counts as true, and is left for the caller to clear. */
static int is_true(Object* result) {
  const int truth = !result || PyObject_IsTrue(result);
  Py_DecRef(result);
  return truth;
}

/* Each `open_` function fills a view and adds to a key. It returns the key's new end, or NULL if Python must look. */

static int64_t* open_buffer(Object* array, View* view, int64_t* key, int library) {
  if (PyObject_GetBuffer(array, view, C_CONTIGUOUS | FORMAT)) return NULL;
  if (view->rank > MOST_RANK || strlen(view->format) > 7) return NULL;
  *key++ = view->rank * 8 + library * 2 + view->readonly;
  strncpy((char*)key++, view->format, 8);
  for (int axis = 0; axis < view->rank; ++axis) *key++ = view->shape[axis];
  return key;
}

static int64_t* open_tensor(Object* object, View* view, int64_t* key) {
  Tensor tensor;
  if (is_true(PyObject_CallFunctionObjArgs(torch.is_neg, object, NULL))) return NULL;
  if (is_true(PyObject_CallFunctionObjArgs(torch.requires_grad, object, NULL)))
    if (is_true(PyObject_CallNoArgs(torch.is_grad_enabled))) return NULL;
  if (torch.exchange->view(object, &tensor) || tensor.device_type != CPU || tensor.rank > MOST_RANK) return NULL;
  *key++ = tensor.rank * 8 + 4;
  *key++ = tensor.kind | tensor.bits << 8 | (int64_t)tensor.lanes << 16;
  int64_t count = 1, has_gaps = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    has_gaps |= tensor.shape[axis] != 1 && tensor.strides[axis] != count;
    count *= *key++ = tensor.shape[axis];
  }
  if (count && (has_gaps || !tensor.data)) return NULL;
  view->data = tensor.data + tensor.offset, view->itemsize = tensor.bits / 8, view->bytes = count * view->itemsize;
  return key;
}

static int is_tensor(Object* type) { return type == torch.tensor || type == torch.parameter; }

static int64_t* open_argument(Object* object, Object* ndarray, View* view, int64_t* key) {
  Object* type = type_of(object);
  view->data = NULL, view->owner = NULL, view->bytes = 0;
  if (type == ndarray || type == jax_array) return open_buffer(object, view, key, type == jax_array);
  if (is_tensor(type)) return open_tensor(object, view, key);
  if (type != &PyFloat_Type && type != &PyLong_Type) return NULL;
  *key = type == &PyFloat_Type ? -1 : -2;
  return key + 1;
}

/* The first `given` of the views are those of `args`, and the rest are new outputs. */
static long check_and_launch(const Plan* plan, Object* const* args, ssize_t given, const View* views, ssize_t count) {
  union { float f32; double f64; int32_t i32; int64_t i64; } scalars[count + 1];
  void* pointers[count + 1];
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
    for (const View* other = views; kind == OUTPUT && at < given && other < views + given; ++other)
      if (other != view && other->data < view->data + view->bytes && view->data < other->data + other->bytes) return UNUSUAL;
  }
  for (ssize_t at = 0; at < given; ++at) {
    if (plan->words[at] != OUTPUT || !is_tensor(type_of(args[at]))) continue;
    Object* written = PyTuple_Pack(1, args[at]);
    const int has_failed = !written || is_true(PyObject_CallFunctionObjArgs(torch.increment_version, written, NULL));
    Py_DecRef(written);
    if (has_failed) return UNUSUAL;
  }
  return launch(plan, pointers, count);
}

/* `filed` is a plan, and then a function that allocates each output that is left out.
 * Returns a status, or those outputs: in a list, or in a tuple if they are to become JAX's arrays. */
static Object* run(Object* filed, Object* ndarray, Object* const* args, const View* given_views, ssize_t given) {
  const Plan* plan = (const Plan*)PyBytes_AsString(PyTuple_GetItem(filed, 0));
  const ssize_t count = given + PyTuple_Size(filed) - 1;
  if (count == given) return PyLong_FromLong(check_and_launch(plan, args, given, given_views, count));
  Object* outputs = PyList_New(count - given);
  View views[count];
  int64_t unused[MOST_RANK + 2], *is_open = outputs ? unused : NULL;
  memcpy(views, given_views, given * sizeof(View));
  ssize_t seen = given;
  while (is_open && seen < count) {
    Object* output = PyObject_CallNoArgs(PyTuple_GetItem(filed, 1 + seen - given));
    if (output) PyList_SetItem(outputs, seen - given, output);
    is_open = output ? open_argument(output, ndarray, &views[seen++], unused) : NULL;
  }
  const long status = is_open ? check_and_launch(plan, args, given, views, count) : UNUSUAL;
  while (seen-- > given) PyBuffer_Release(&views[seen]);
  int is_for_jax = 0;
  for (ssize_t at = 0; at < given; ++at) is_for_jax |= type_of(args[at]) == jax_array;
  if (!status && !is_for_jax) return outputs;
  PyErr_Clear();
  Object* result = status ? PyLong_FromLong(status) : PyList_AsTuple(outputs);
  Py_DecRef(outputs);
  return result;
}

/* `self` is (plans, numpy.ndarray). Returns what `run` does; or the key, if nothing is filed under it. */
static Object* call(Object* self, Object* const* args, ssize_t count) {
  if (count > MOST_ARGUMENTS) return PyLong_FromLong(UNUSUAL);
  Object* ndarray = PyTuple_GetItem(self, 1);
  View views[count + 1];
  int64_t key[count * (MOST_RANK + 2) + 1], *end = key;
  ssize_t seen = 0;
  for (; end && seen < count; ++seen) end = open_argument(args[seen], ndarray, &views[seen], end);
  Object* result = end ? PyBytes_FromStringAndSize((char*)key, (end - key) * 8) : NULL;
  Object* filed = result ? PyDict_GetItem(PyTuple_GetItem(self, 0), result) : NULL;
  if (filed) {
    Py_DecRef(result);
    Py_IncRef(filed); /* another thread may empty the table while this one runs */
    result = run(filed, ndarray, args, views, count);
    Py_DecRef(filed);
  }
  PyErr_Clear();
  while (seen--) PyBuffer_Release(&views[seen]);
  return result ? result : PyLong_FromLong(UNUSUAL);
}

Object* tir_bind(Object* self) {
  static Method method = {"call", call, FASTCALL, NULL};
  return PyCFunction_NewEx(&method, self, NULL);
}

/* For arguments that Python has checked and made contiguous. */
long tir_launch(const Plan* plan, void* const* pointers, ssize_t count) { return launch(plan, pointers, count); }
