/* What the files of the Python module share. It takes plain addresses, shapes and strides, and does not link
 * PyTorch. Functions that return bool have set a Python exception when they return false. */
#pragma once

#include <Python.h>

#include <stdbool.h>

#include "thinmat.h"

/* An operation's function takes (context, stream, kernel, workspace, workspace bytes) and then its operands.
 */
enum { CALL_ARGUMENTS = 5 };

#define BINDING(name)                                                                         \
  static PyObject *name(PyObject *module __attribute__((unused)), PyObject *const *arguments, \
                        Py_ssize_t count)
#define METHOD(python_name, function) \
  { python_name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL }

/* Each family's functions. */
extern PyMethodDef attention_methods[];
extern PyMethodDef block_methods[];
extern PyMethodDef prune_methods[];
extern PyMethodDef weight_methods[];
extern PyMethodDef training_methods[];
extern PyMethodDef gather_methods[];

bool expect_arguments(Py_ssize_t count, Py_ssize_t expected);
bool raise_unless_ok(thin_status status);
bool read_integer(PyObject *object, int64_t *value);
bool read_address(PyObject *object, void **address);

/* From a tuple of exactly `count` integers. */
bool read_integers(PyObject *tuple, int64_t *values, Py_ssize_t count);

/* From a tuple that starts (address, type, shape, strides). */
bool read_tensor(PyObject *object, thin_tensor *tensor);

/* The same, or None, which makes `*given` null. */
bool read_optional_tensor(PyObject *object, thin_tensor *storage, const thin_tensor **given);

/* From the tuple that block.c describes. */
bool read_layout(PyObject *object, thin_layout *layout);

/* From the tuple that weights.c describes. */
bool read_packed(PyObject *object, thin_packed *packed);

typedef thin_status (*operation_call)(const thin_context *context, void *operands, const thin_call *call);

/* Runs an operation without the GIL, and returns the name of its kernel. If the workspace is too small, it
 * runs nothing and returns the number of bytes needed. */
PyObject *run_operation(PyObject *const *arguments, operation_call operation, void *operands);
