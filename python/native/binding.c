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

bool read_address(PyObject *object, void **address) {
  *address = PyLong_AsVoidPtr(object);
  return *address || !PyErr_Occurred();
}

static bool expect_tuple(PyObject *tuple, Py_ssize_t count) {
  Py_ssize_t size = PyTuple_Size(tuple);
  return size >= 0 && expect_arguments(size, count);
}

bool read_integers(PyObject *tuple, int64_t *values, Py_ssize_t count) {
  if (!expect_tuple(tuple, count)) return false;
  for (Py_ssize_t at = 0; at < count; at++) {
    if (!read_integer(PyTuple_GetItem(tuple, at), &values[at])) return false;
  }
  return true;
}

bool read_tensor(PyObject *object, thin_tensor *tensor) {
  int64_t dtype;
  if (!PyTuple_GetItem(object, 3) || !read_integer(PyTuple_GetItem(object, 1), &dtype)) return false;
  Py_ssize_t rank = PyTuple_Size(PyTuple_GetItem(object, 2));
  if (rank < 0) return false;
  *tensor = (thin_tensor){.dtype = (thin_dtype)dtype, .rank = (int32_t)rank};
  /* The library refuses a higher rank by name, without reading the sizes. */
  return read_address(PyTuple_GetItem(object, 0), &tensor->data) &&
         (rank > THIN_MAX_RANK || (read_integers(PyTuple_GetItem(object, 2), tensor->shape, rank) &&
                                   read_integers(PyTuple_GetItem(object, 3), tensor->strides, rank)));
}

bool read_optional_tensor(PyObject *object, thin_tensor *storage, const thin_tensor **given) {
  *given = object == Py_None ? NULL : storage;
  return object == Py_None || read_tensor(object, storage);
}

PyObject *run_operation(PyObject *const *arguments, operation_call operation, void *operands) {
  thin_plan plan = {.size = sizeof plan, .kernel = "none"};
  thin_call call = {.size = sizeof call, .plan = &plan};
  void *context;
  int64_t workspace_bytes;
  if (!read_address(arguments[0], &context) || !read_address(arguments[1], &call.stream) ||
      (arguments[2] != Py_None && !(call.kernel = PyUnicode_AsUTF8AndSize(arguments[2], NULL))) ||
      !read_address(arguments[3], &call.workspace) || !read_integer(arguments[4], &workspace_bytes) ||
      !raise_unless_ok(operation(context, operands, &call))) {
    return NULL;
  }
  call.workspace_bytes = (size_t)workspace_bytes;
  if (plan.workspace_bytes > call.workspace_bytes) return PyLong_FromSize_t(plan.workspace_bytes);

  call.plan = NULL;
  if (strcmp(plan.kernel, "none") != 0) call.kernel = plan.kernel; /* saves choosing again */
  PyThreadState *thread = PyEval_SaveThread();
  thin_status status = operation(context, operands, &call);
  PyEval_RestoreThread(thread);
  return raise_unless_ok(status) ? PyUnicode_FromString(plan.kernel) : NULL;
}
