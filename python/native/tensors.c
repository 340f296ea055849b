/* Reads PyTorch's tensors through DLPack's table of C functions, which is many times faster than asking for
 * their attributes. */
#include "binding.h"

/* The parts of DLPack 1 that are used here. */
enum { DL_MAJOR_VERSION = 1, DL_CPU = 1, DL_CUDA = 2 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_FLOAT8_E4M3FN = 10 };

typedef struct {
  uintptr_t data;
  int32_t device_kind, device_index, rank;
  uint8_t number_kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct {
  uint32_t major_version, minor_version;
  void *unused[4];
  int (*describe)(void *object, dl_tensor *tensor);
} dl_functions;

static struct {
  const dl_functions *dl;
  PyObject *tensor_type, *parameter_type, *view;
  PyObject *is_meta, *is_neg, *requires_grad; /* names of attributes */
} torch;

static thin_dtype dtype_of(const dl_tensor *tensor) {
  switch (tensor->number_kind << 8 | tensor->bits) {
    case DL_FLOAT << 8 | 32: return THIN_F32;
    case DL_FLOAT << 8 | 16: return THIN_F16;
    case DL_BFLOAT << 8 | 16: return THIN_BF16;
    case DL_UINT << 8 | 8: return THIN_U8;
    case DL_INT << 8 | 32: return THIN_I32;
    case DL_INT << 8 | 64: return THIN_I64;
    case DL_INT << 8 | 8: return THIN_I8;
    case DL_FLOAT8_E4M3FN << 8 | 8: return THIN_F8_E4M3;
    default: return (thin_dtype)0;
  }
}

static void *address_of(const dl_tensor *tensor) { return (void *)(tensor->data + tensor->byte_offset); }

static bool is_usable(const python_context *on, const dl_tensor *tensor) {
  bool is_there = on->kind == THIN_CUDA ? tensor->device_kind == DL_CUDA && tensor->device_index == on->index
                                        : tensor->device_kind == DL_CPU;
  return is_there && dtype_of(tensor) && ((uintptr_t)address_of(tensor) & (tensor->bits / 8U - 1)) == 0;
}

/* Takes over the reference to `copy`, which may be null after an error, and keeps it until the call ends. */
static bool describe_copy(python_call *call, PyObject *copy, dl_tensor *tensor) {
  if (!copy) return false;
  if (!call->copies) call->copies = PyList_New(0);
  bool kept = call->copies && PyList_Append(call->copies, copy) == 0;
  Py_DECREF(copy);
  return kept && torch.dl->describe(copy, tensor) == 0;
}

/* Python says what is wrong with a tensor that is not usable as it is, or gives one that is. */
static bool describe(python_call *call, PyObject *object, const char *name, dl_tensor *tensor) {
  if (torch.dl->describe(object, tensor) != 0)
    PyErr_Clear();
  else if (is_usable(call->on, tensor))
    return true;
  return describe_copy(call, PyObject_CallFunction(torch.view, "OOs", object, call->on->torch_device, name),
                       tensor);
}

static thin_tensor *read_tensor(python_call *call, PyObject *object, const char *name) {
  dl_tensor given;
  if (call->failed || object == Py_None || (call->failed = !describe(call, object, name, &given)))
    return NULL;
  thin_tensor *tensor = call->spare_tensor++;
  *tensor = (thin_tensor){address_of(&given), dtype_of(&given), .rank = given.rank};
  /* The library refuses a higher rank by name, without reading the sizes. */
  for (int axis = 0; axis < given.rank && axis < THIN_MAX_RANK; axis++) {
    tensor->shape[axis] = given.shape[axis];
    tensor->strides[axis] = given.strides[axis];
  }
  return tensor;
}

thin_tensor *take_tensor(python_call *call, const char *name) { return read_tensor(call, take(call), name); }

/* False if the rows are not evenly spaced. Strides that do not matter are those of a contiguous matrix. */
static bool fold(const dl_tensor *tensor, thin_tensor *matrix) {
  const int last = tensor->rank - 1;
  int64_t rows = 1, columns = tensor->shape[last], pitch = columns;
  bool is_even = true;
  for (int axis = last - 1; axis >= 0; axis--) {
    if (tensor->shape[axis] == 1) continue;
    if (rows == 1) pitch = tensor->strides[axis];
    is_even &= tensor->strides[axis] == rows * pitch;
    rows *= tensor->shape[axis];
  }
  *matrix = thin_matrix(address_of(tensor), dtype_of(tensor), rows, columns);
  if (rows == 0 || columns == 0) return true;
  matrix->strides[0] = pitch;
  if (columns > 1) matrix->strides[1] = tensor->strides[last];
  return is_even;
}

thin_tensor *take_rows(python_call *call, const char *name) {
  PyObject *object = take(call);
  dl_tensor given;
  if (call->failed || (call->failed = !describe(call, object, name, &given))) return NULL;
  if (given.rank == 0) {
    check_object(call, PyErr_Format(PyExc_ValueError, "%s is []; expected at least one dimension", name));
    return NULL;
  }
  thin_tensor *matrix = call->spare_tensor++;
  call->failed =
      !fold(&given, matrix) &&
      !(describe_copy(call, PyObject_CallMethod(object, "contiguous", NULL), &given) && fold(&given, matrix));
  return matrix;
}

thin_tensor take_described_bytes(python_call *call, const char *name, int64_t *fields, Py_ssize_t count) {
  PyObject *pair = take(call), *descriptor = call->failed ? NULL : PyTuple_GetItem(pair, 1);
  const thin_tensor *bytes =
      check_object(call, descriptor) ? read_tensor(call, PyTuple_GetItem(pair, 0), name) : NULL;
  read_integers(call, descriptor, fields, count);
  return bytes ? *bytes : (thin_tensor){0};
}

/* Takes over the reference to an answer. Gives 1 if it is False, 0 if not, and -1 after an error. */
static int is_false(PyObject *answer) {
  if (!answer) return -1;
  int result = answer == Py_False;
  Py_DECREF(answer);
  return result;
}

/* (tensors or Nones, whether gradients are enabled). Operands share a device, so one tells if it is meta. */
FUNCTION(are_plain) {
  PyObject *tensors = take(call), *has_gradients = take(call);
  Py_ssize_t length = call->failed ? -1 : PyTuple_Size(tensors);
  int plain = length < 0 ? -1 : 1;
  for (Py_ssize_t at = 0; at < length && plain > 0; at++) {
    PyObject *tensor = PyTuple_GetItem(tensors, at), *type = (PyObject *)Py_TYPE(tensor);
    if (at > 0 && tensor == Py_None) continue;
    plain = type == torch.tensor_type || type == torch.parameter_type;
    if (plain > 0 && has_gradients == Py_True)
      plain = is_false(PyObject_GetAttr(tensor, torch.requires_grad));
    if (plain > 0) plain = is_false(PyObject_CallMethodObjArgs(tensor, torch.is_neg, NULL));
    if (plain > 0 && at == 0) plain = is_false(PyObject_GetAttr(tensor, torch.is_meta));
  }
  return plain < 0 ? NULL : PyBool_FromLong(plain);
}

/* (torch.Tensor, nn.Parameter, runtime.view). It comes before any other call. */
FUNCTION(connect) {
  torch.tensor_type = Py_NewRef(take(call));
  torch.parameter_type = Py_NewRef(take(call));
  torch.view = Py_NewRef(take(call));
  if (call->failed) return NULL;
  PyObject *capsule = PyObject_GetAttrString(torch.tensor_type, "__dlpack_c_exchange_api__");
  torch.dl = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  if (!torch.dl || torch.dl->major_version != DL_MAJOR_VERSION || !torch.dl->describe) {
    PyErr_SetString(PyExc_ImportError,
                    "thinmat needs PyTorch 2.10 or later, for the C functions of DLPack 1");
    return NULL;
  }
  bool named = (torch.is_meta = PyUnicode_InternFromString("is_meta")) &&
               (torch.is_neg = PyUnicode_InternFromString("is_neg")) &&
               (torch.requires_grad = PyUnicode_InternFromString("requires_grad"));
  return named ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef tensor_methods[] = {METHOD(are_plain), METHOD(connect), {0}};
