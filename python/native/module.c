/* thinmat._backend._native: contexts, and the list of the other files' functions. */
#include "binding.h"

#include <dlfcn.h>

static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, thin_task task,
                                     void *argument);

static void run_on_torch_threads(void *pool, int64_t count, thin_task task, void *argument) {
  (void)pool;
  torch_parallel_for(0, count, 1, task, argument);
}

/* `given` holds the PyTorch device, and its functions in python_context's order. */
static PyObject *create_context(thin_context_options options, PyObject *const *given) {
  thin_context *context;
  options.size = sizeof options;
  if (!raise_unless_ok(thin_context_create(&options, &context))) return NULL;
  python_context *made = PyMem_Malloc(sizeof *made);
  if (!made) {
    thin_context_destroy(context);
    return PyErr_NoMemory();
  }
  *made = (python_context){context,
                           options.device,
                           options.index,
                           Py_NewRef(given[0]),
                           Py_NewRef(given[1]),
                           Py_NewRef(given[2]),
                           Py_NewRef(given[3])};
  return PyCapsule_New(made, NULL, NULL);
}

/* Takes the path of a loaded PyTorch library, as bytes. Two sets of threads would fight for the cores. */
FUNCTION(open_cpu) {
  const char *path = expect_arguments(count, 5) ? PyBytes_AsString(arguments[0]) : NULL;
  if (!path) return NULL;
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD),
       *entry = library ? dlsym(library, "torch_parallel_for") : NULL;
  if (!entry)
    return PyErr_Format(PyExc_RuntimeError,
                        "thinmat needs PyTorch 2.10 or later: %s has no torch_parallel_for", path);
  memcpy(&torch_parallel_for, &entry, sizeof entry);
  return create_context((thin_context_options){.parallel_for = run_on_torch_threads}, arguments + 1);
}

FUNCTION(open_cuda) {
  int64_t index;
  if (!expect_arguments(count, 5) || !read_integer(arguments[0], &index)) return NULL;
  return create_context((thin_context_options){.device = THIN_CUDA, .index = (int32_t)index}, arguments + 1);
}

FUNCTION(describe) {
  const python_context *on;
  if (!expect_arguments(count, 1) || !read_context(arguments[0], &on)) return NULL;
  return PyUnicode_FromString(thin_context_describe(on->context));
}

/* Gives (operation, kernel), or None past the last. */
FUNCTION(kernel_name) {
  const python_context *on;
  int64_t index;
  if (!expect_arguments(count, 2) || !read_context(arguments[0], &on) || !read_integer(arguments[1], &index))
    return NULL;
  const char *operation, *name = thin_kernel_name(on->context, (size_t)index, &operation);
  return name ? Py_BuildValue("ss", operation, name) : Py_NewRef(Py_None);
}

static PyMethodDef context_methods[] = {
    METHOD(open_cpu), METHOD(open_cuda), METHOD(describe), METHOD(kernel_name), {0},
};

static PyMethodDef *const files[] = {
    attention_methods, block_methods,    gather_methods, prune_methods,
    tensor_methods,    training_methods, weight_methods, NULL,
};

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
