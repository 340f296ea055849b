/* What the files of the Python module share. It does not link PyTorch. Functions that return bool have set a
 * Python exception when they return false. */
#pragma once

#include <Python.h>

#include <stdbool.h>

#include "thinmat.h"

/* A device, as Python holds it. It lasts as long as the process. */
typedef struct {
  thin_context *context;
  thin_device kind;
  int32_t index;
  PyObject *torch_device;
  PyObject *current_stream, *allocate, *release; /* the functions that runtime.py describes */
} python_context;

typedef struct {
  const python_context *on;
  const char *kernel;
  PyObject *copies; /* a list of the tensors that stand in for operands, or null */
} python_call;

typedef PyObject *(*operation_binding)(python_call *call, PyObject *const *operands);
PyObject *call_binding(PyObject *const *arguments, Py_ssize_t count, operation_binding binding,
                       Py_ssize_t operands);

#define FUNCTION(name)                                                                        \
  static PyObject *name(PyObject *module __attribute__((unused)), PyObject *const *arguments, \
                        Py_ssize_t count)

/* A function that takes a context, a kernel's name or None, and then so many operands. */
#define OPERATION(name, operand_count)                                                  \
  static PyObject *bind_##name(python_call *call, PyObject *const *operands);           \
  FUNCTION(name) { return call_binding(arguments, count, bind_##name, operand_count); } \
  static PyObject *bind_##name(python_call *call, PyObject *const *operands)

#define METHOD(name) \
  { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

/* Each file's functions. */
extern PyMethodDef attention_methods[], block_methods[], gather_methods[], prune_methods[], tensor_methods[],
    training_methods[], weight_methods[];

bool expect_arguments(Py_ssize_t count, Py_ssize_t expected);
bool raise_unless_ok(thin_status status);
bool read_integer(PyObject *object, int64_t *value);
bool read_double(PyObject *object, double *value);
bool read_float(PyObject *object, float *value);
bool read_context(PyObject *object, const python_context **context);

/* From a sequence of `expected` integers. */
bool read_integers(PyObject *sequence, int64_t *values, Py_ssize_t expected);

/* From a PyTorch tensor on the call's device. Errors call it `name`. */
bool read_tensor(python_call *call, PyObject *object, const char *name, thin_tensor *tensor);

/* The same, or None, which makes `*given` null. */
bool read_optional_tensor(python_call *call, PyObject *object, const char *name, thin_tensor *storage,
                          const thin_tensor **given);

/* As read_tensor, with all axes but the last folded into one. */
bool read_rows(python_call *call, PyObject *object, const char *name, thin_tensor *matrix);

/* From a pair: a vector of bytes or None, and `*descriptor`, which is borrowed. */
bool read_described_bytes(python_call *call, PyObject *pair, const char *name, void **data, size_t *bytes,
                          PyObject **descriptor);

/* From such pairs. The descriptors are LayoutDescriptor and Descriptor, of thinmat._weights. */
bool read_layout(python_call *call, PyObject *pair, thin_layout *layout);
bool read_packed(python_call *call, PyObject *pair, thin_packed *packed);

typedef thin_status (*library_call)(const thin_context *context, void *operands, const thin_call *call);

/* Runs it on the current stream, with a workspace and without the GIL. Returns the name of its kernel. */
PyObject *run_operation(const python_call *call, library_call operation, void *operands);
