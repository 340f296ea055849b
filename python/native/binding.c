#include "binding.h"

bool check_status(python_call *call, thin_status status) {
  if (status == THIN_OK || call->failed) return !call->failed;
  PyObject *kind = status == THIN_INVALID ? PyExc_ValueError : PyExc_RuntimeError;
  PyErr_Format(status == THIN_OUT_OF_MEMORY ? PyExc_MemoryError : kind, "%s", thin_last_error());
  return check_object(call, NULL);
}

bool check_object(python_call *call, const void *object) { return !(call->failed |= !object); }

PyObject *take(python_call *call) {
  if (!call->failed && call->next == call->end)
    check_object(call, PyErr_Format(PyExc_TypeError, "too few arguments"));
  return call->failed ? Py_None : *call->next++;
}

bool take_none(python_call *call) {
  return call->failed || (call->next < call->end && *call->next == Py_None && take(call));
}

static int64_t read_integer(python_call *call, PyObject *object) {
  const int64_t value = call->failed ? 0 : PyLong_AsLongLong(object);
  call->failed |= value == -1 && PyErr_Occurred();
  return value;
}

int64_t take_integer(python_call *call) { return read_integer(call, take(call)); }

double take_double(python_call *call) {
  PyObject *object = take(call);
  const double value = call->failed ? 0 : PyFloat_AsDouble(object);
  call->failed |= value == -1 && PyErr_Occurred();
  return value;
}

void take_context(python_call *call) {
  PyObject *capsule = take(call);
  if (!call->failed) check_object(call, call->on = PyCapsule_GetPointer(capsule, NULL));
}

void read_integers(python_call *call, PyObject *sequence, int64_t *values, Py_ssize_t expected) {
  PyObject *tuple = call->failed ? NULL : PySequence_Tuple(sequence);
  if (check_object(call, tuple) && PyTuple_Size(tuple) != expected)
    check_object(
        call, PyErr_Format(PyExc_TypeError, "expected %zd values, got %zd", expected, PyTuple_Size(tuple)));
  for (Py_ssize_t at = 0; at < expected; at++)
    values[at] = call->failed ? 0 : read_integer(call, PyTuple_GetItem(tuple, at));
  Py_XDECREF(tuple);
}

PyObject *call_binding(binding *body, PyObject *const *arguments, Py_ssize_t count, bool is_operation) {
  python_call call = {arguments, arguments + count, .spare_tensor = call.tensors,
                      .how = {sizeof call.how, .plan = &call.plan},
                      .plan = {sizeof call.plan, .kernel = "none"}};
  if (is_operation) take_context(&call);
  if (is_operation && !take_none(&call))
    check_object(&call, call.how.kernel = PyUnicode_AsUTF8AndSize(take(&call), NULL));
  PyObject *result = call.failed ? NULL : body(&call);
  Py_XDECREF(call.copies);
  Py_XDECREF(call.stream);
  Py_XDECREF(call.workspace);
  return result;
}

/* `result` is an address, as one of the context's functions gave it. */
static bool read_address(python_call *call, PyObject *result, void **address) {
  if (!check_object(call, result)) return false;
  *address = PyLong_AsVoidPtr(result);
  return *address || !PyErr_Occurred() || check_object(call, NULL);
}

bool next_pass(python_call *call) {
  if (call->failed) return false;
  const python_context *on = call->on;
  thin_call *how = &call->how;
  if (++call->passes == 1)
    return read_address(call, call->stream = PyObject_CallNoArgs(on->current_stream), &how->stream);
  if (call->passes == 2) {
    if (!check_status(call, call->status)) return false;
    how->plan = NULL;
    if (strcmp(call->plan.kernel, "none") != 0) how->kernel = call->plan.kernel; /* saves choosing again */
    if ((how->workspace_bytes = call->plan.workspace_bytes)) {
      call->workspace =
          PyObject_CallFunction(on->allocate, "nO", (Py_ssize_t)how->workspace_bytes, call->stream);
      if (!read_address(call, call->workspace, &how->workspace)) return false;
    }
    call->thread = PyEval_SaveThread();
    return true;
  }
  PyEval_RestoreThread(call->thread);
  if (call->workspace) {
    PyObject *released = PyObject_CallFunctionObjArgs(on->release, call->workspace, NULL);
    check_object(call, released);
    Py_XDECREF(released);
  }
  check_status(call, call->status);
  return false;
}

PyObject *kernel_of(const python_call *call) {
  return call->failed ? NULL : PyUnicode_FromString(call->plan.kernel);
}
