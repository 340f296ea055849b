/* thinmat._native: contexts, and the list of the families' functions. A context lasts as long as the process.
 */
#include "binding.h"

#include <dlfcn.h>

static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, thin_task task,
                                     void *argument);

static void run_on_torch_threads(void *pool, int64_t count, thin_task task, void *argument) {
  (void)pool;
  torch_parallel_for(0, count, 1, task, argument);
}

static PyObject *create_context(const thin_context_options *options) {
  thin_context *context;
  return raise_unless_ok(thin_context_create(options, &context)) ? PyLong_FromVoidPtr(context) : NULL;
}

/* Takes the path of a loaded PyTorch library, as bytes. Two sets of threads would fight for the cores. */
BINDING(open_cpu) {
  const char *path = expect_arguments(count, 1) ? PyBytes_AsString(arguments[0]) : NULL;
  if (!path) return NULL;
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD),
       *entry = library ? dlsym(library, "torch_parallel_for") : NULL;
  if (!entry)
    return PyErr_Format(PyExc_RuntimeError,
                        "thinmat needs PyTorch 2.10 or later: %s has no torch_parallel_for", path);
  memcpy(&torch_parallel_for, &entry, sizeof entry);
  return create_context(
      &(thin_context_options){.size = sizeof(thin_context_options), .parallel_for = run_on_torch_threads});
}

BINDING(open_cuda) {
  int64_t index;
  if (!expect_arguments(count, 1) || !read_integer(arguments[0], &index)) return NULL;
  return create_context(&(thin_context_options){
      .size = sizeof(thin_context_options), .device = THIN_CUDA, .index = (int32_t)index});
}

BINDING(describe) {
  void *context;
  if (!expect_arguments(count, 1) || !read_address(arguments[0], &context)) return NULL;
  return PyUnicode_FromString(thin_context_describe(context));
}

/* Gives (operation, kernel), or None past the last. */
BINDING(kernel_name) {
  void *context;
  int64_t index;
  if (!expect_arguments(count, 2) || !read_address(arguments[0], &context) ||
      !read_integer(arguments[1], &index))
    return NULL;
  const char *operation, *name = thin_kernel_name(context, (size_t)index, &operation);
  return name ? Py_BuildValue("ss", operation, name) : Py_NewRef(Py_None);
}

static PyMethodDef context_methods[] = {
    METHOD("open_cpu", open_cpu),
    METHOD("open_cuda", open_cuda),
    METHOD("describe", describe),
    METHOD("kernel_name", kernel_name),
    {0},
};

static PyMethodDef *const families[] = {
    attention_methods, block_methods, prune_methods, weight_methods, training_methods, gather_methods, NULL,
};

PyMODINIT_FUNC PyInit__native(void) { /* NOLINT(bugprone-reserved-identifier) */
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "thinmat._native", .m_size = -1,
                                   .m_methods = context_methods};
  PyObject *module = PyModule_Create(&definition);
  bool failed = !module || PyModule_AddStringConstant(module, "version", thin_version()) < 0;
  for (PyMethodDef *const *methods = families; *methods && !failed; methods++)
    failed = PyModule_AddFunctions(module, *methods) < 0;
  if (failed) Py_CLEAR(module);
  return module;
}
