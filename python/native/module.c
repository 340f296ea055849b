/* thinmat._backend._native: contexts, and the list of the other files' functions. */
#include "binding.h"

#include <dlfcn.h>

static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, thin_task task,
                                     void *argument);

static void run_on_torch_threads(void *pool, int64_t count, thin_task task, void *argument) {
  (void)pool;
  torch_parallel_for(0, count, 1, task, argument);
}

/* Takes the PyTorch device, and its functions in python_context's order. */
static PyObject *create_context(python_call *call, thin_context_options options) {
  PyObject *device = take(call), *current_stream = take(call), *allocate = take(call), *release = take(call);
  thin_context *context;
  options.size = sizeof options;
  if (call->failed || !check_status(call, thin_context_create(&options, &context))) return NULL;
  python_context *made = PyMem_Malloc(sizeof *made);
  if (!made) {
    thin_context_destroy(context);
    return PyErr_NoMemory();
  }
  *made = (python_context){context,
                           options.device,
                           options.index,
                           .torch_device = Py_NewRef(device),
                           Py_NewRef(current_stream),
                           Py_NewRef(allocate),
                           Py_NewRef(release)};
  return PyCapsule_New(made, NULL, NULL);
}

/* Takes the path of a loaded PyTorch library, as bytes. Two sets of threads would fight for the cores. */
FUNCTION(open_cpu) {
  const char *path = PyBytes_AsString(take(call));
  if (!path) return NULL;
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD),
       *entry = library ? dlsym(library, "torch_parallel_for") : NULL;
  if (!entry)
    return PyErr_Format(PyExc_RuntimeError,
                        "thinmat needs PyTorch 2.10 or later: %s has no torch_parallel_for", path);
  memcpy(&torch_parallel_for, &entry, sizeof entry);
  return create_context(call, (thin_context_options){.parallel_for = run_on_torch_threads});
}

FUNCTION(open_cuda) {
  return create_context(call,
                        (thin_context_options){.device = THIN_CUDA, .index = (int32_t)take_integer(call)});
}

FUNCTION(describe) {
  take_context(call);
  return call->failed ? NULL : PyUnicode_FromString(thin_context_describe(call->on->context));
}

/* Gives (operation, kernel), or None past the last. */
FUNCTION(kernel_name) {
  take_context(call);
  const size_t index = (size_t)take_integer(call);
  if (call->failed) return NULL;
  const char *operation, *name = thin_kernel_name(call->on->context, index, &operation);
  return name ? Py_BuildValue("ss", operation, name) : Py_NewRef(Py_None);
}

static PyMethodDef context_methods[] = {
    METHOD(open_cpu), METHOD(open_cuda), METHOD(describe), METHOD(kernel_name), {0}};
static PyMethodDef *const files[] = {attention_methods, block_methods,  gather_methods, prune_methods,
                                     routing_methods,   tensor_methods, weight_methods, NULL};

PyMODINIT_FUNC PyInit__native(void) { /* NOLINT(bugprone-reserved-identifier) */
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "thinmat._backend._native", .m_size = -1,
                                   .m_methods = context_methods};
  PyObject *module = PyModule_Create(&definition);
  bool failed = !module || PyModule_AddStringConstant(module, "version", thin_version()) < 0;
  for (PyMethodDef *const *methods = files; *methods && !failed; methods++)
    failed = PyModule_AddFunctions(module, *methods) < 0;
  if (failed) Py_CLEAR(module);
  return module;
}
