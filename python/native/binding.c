#include "binding.h"

bool expect_arguments(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd values, got %zd", expected, count);
  return count == expected;
}

bool raise_unless_ok(thin_status status) {
  if (status == THIN_OK) return true;
  PyObject *kind = status == THIN_INVALID ? PyExc_ValueError : PyExc_RuntimeError;
  PyErr_Format(status == THIN_OUT_OF_MEMORY ? PyExc_MemoryError : kind, "%s", thin_last_error());
  return false;
}

bool read_integer(PyObject *object, int64_t *value) {
  *value = PyLong_AsLongLong(object);
  return *value != -1 || !PyErr_Occurred();
}

bool read_double(PyObject *object, double *value) {
  *value = PyFloat_AsDouble(object);
  return *value != -1 || !PyErr_Occurred();
}

bool read_float(PyObject *object, float *value) {
  double wide;
  if (!read_double(object, &wide)) return false;
  *value = (float)wide;
  return true;
}

static bool read_address(PyObject *object, void **address) {
  *address = PyLong_AsVoidPtr(object);
  return *address || !PyErr_Occurred();
}

bool read_context(PyObject *object, const python_context **context) {
  *context = PyCapsule_GetPointer(object, NULL);
  return *context != NULL;
}

bool read_integers(PyObject *sequence, int64_t *values, Py_ssize_t expected) {
  PyObject *tuple = PySequence_Tuple(sequence);
  if (!tuple) return false;
  Py_ssize_t count = PyTuple_Size(tuple);
  bool read = expect_arguments(count, expected);
  for (Py_ssize_t at = 0; read && at < count; at++)
    read = read_integer(PyTuple_GetItem(tuple, at), &values[at]);
  Py_DECREF(tuple);
  return read;
}

PyObject *call_binding(PyObject *const *arguments, Py_ssize_t count, operation_binding binding,
                       Py_ssize_t operands) {
  python_call call = {0};
  if (!expect_arguments(count, 2 + operands) || !read_context(arguments[0], &call.on) ||
      (arguments[1] != Py_None && !(call.kernel = PyUnicode_AsUTF8AndSize(arguments[1], NULL)))) {
    return NULL;
  }
  PyObject *result = binding(&call, arguments + 2);
  Py_XDECREF(call.copies);
  return result;
}

static thin_status launch(const python_context *on, library_call operation, void *operands,
                          const thin_call *how) {
  PyThreadState *thread = PyEval_SaveThread();
  thin_status status = operation(on->context, operands, how);
  PyEval_RestoreThread(thread);
  return status;
}

static bool launch_with_workspace(const python_context *on, library_call operation, void *operands,
                                  thin_call *how, PyObject *stream) {
  PyObject *address = PyObject_CallFunction(on->allocate, "nO", (Py_ssize_t)how->workspace_bytes, stream);
  if (!address || !read_address(address, &how->workspace)) {
    Py_XDECREF(address);
    return false;
  }
  thin_status status = launch(on, operation, operands, how);
  PyObject *released = PyObject_CallFunctionObjArgs(on->release, address, NULL);
  Py_DECREF(address);
  if (!released) return false;
  Py_DECREF(released);
  return raise_unless_ok(status);
}

PyObject *run_operation(const python_call *call, library_call operation, void *operands) {
  const python_context *on = call->on;
  thin_plan plan = {.size = sizeof plan, .kernel = "none"};
  thin_call how = {.size = sizeof how, .kernel = call->kernel, .plan = &plan};
  PyObject *stream = PyObject_CallNoArgs(on->current_stream);
  if (!stream) return NULL;
  bool ran = read_address(stream, &how.stream) && raise_unless_ok(operation(on->context, operands, &how));
  if (ran) {
    how.plan = NULL;
    how.workspace_bytes = plan.workspace_bytes;
    if (strcmp(plan.kernel, "none") != 0) how.kernel = plan.kernel; /* saves choosing again */
    ran = plan.workspace_bytes ? launch_with_workspace(on, operation, operands, &how, stream)
                               : raise_unless_ok(launch(on, operation, operands, &how));
  }
  Py_DECREF(stream);
  return ran ? PyUnicode_FromString(plan.kernel) : NULL;
}
