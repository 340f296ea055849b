/* What the files of the Python module share. It does not link PyTorch.
 *
 * A binding takes its arguments in order, and then calls RUN. After an error the `take` functions give zeros
 * and RUN does nothing, so a binding needs no checks of its own. */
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

enum { MOST_TENSORS = 12 };

typedef struct {
  PyObject *const *next, *const *end; /* the arguments that are left */
  bool failed;                        /* a Python exception is set */
  const python_context *on;
  thin_tensor tensors[MOST_TENSORS], *spare_tensor;
  PyObject *copies; /* a list of the tensors that stand in for operands, or null */

  /* The state of RUN. */
  int passes;
  thin_status status;
  thin_call how;
  thin_plan plan;
  PyObject *stream, *workspace;
  PyThreadState *thread;
} python_call;

typedef PyObject *binding(python_call *call);
PyObject *call_binding(binding *body, PyObject *const *arguments, Py_ssize_t count, bool is_operation);

#define BINDING(name, is_operation)                                                           \
  static binding bind_##name;                                                                 \
  static PyObject *name(PyObject *module __attribute__((unused)), PyObject *const *arguments, \
                        Py_ssize_t count) {                                                   \
    return call_binding(bind_##name, arguments, count, is_operation);                         \
  }                                                                                           \
  static PyObject *bind_##name(python_call *call)

/* An operation's first two arguments, a context and a kernel's name or None, are taken for it. */
#define FUNCTION(name) BINDING(name, false)
#define OPERATION(name) BINDING(name, true)
#define METHOD(name) \
  { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

/* Each file's functions. */
extern PyMethodDef attention_methods[], block_methods[], gather_methods[], prune_methods[], routing_methods[],
    tensor_methods[], weight_methods[];

/* Each gives whether the call is still good. `object` is the result of a Python function. */
bool check_status(python_call *call, thin_status status);
bool check_object(python_call *call, const void *object);

PyObject *take(python_call *call); /* borrowed */
bool take_none(python_call *call); /* only if None is next */
int64_t take_integer(python_call *call);
double take_double(python_call *call);
void take_context(python_call *call);
void read_integers(python_call *call, PyObject *sequence, int64_t *values, Py_ssize_t expected);

/* A PyTorch tensor on the call's device, or null for None. Errors call it `name`. */
thin_tensor *take_tensor(python_call *call, const char *name);

/* A tensor with all its axes but the last folded into one. */
thin_tensor *take_rows(python_call *call, const char *name);

/* A pair: a vector of bytes or None, and one of the descriptors of thinmat._weights, which has `count`
 * fields. */
thin_tensor take_described_bytes(python_call *call, const char *name, int64_t *fields, Py_ssize_t count);
thin_layout take_layout(python_call *call);

/* Calls a function of the library twice: for its plan, and then on the current stream, with a workspace and
 * without the GIL. kernel_of then gives the name of its kernel, or null after an error. */
#define RUN(function, ...) \
  while (next_pass(call)) call->status = function(call->on->context, __VA_ARGS__, &call->how)
bool next_pass(python_call *call);
PyObject *kernel_of(const python_call *call);
