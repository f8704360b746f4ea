// The Python module: it turns arguments into machine words and calls the kernels that registered themselves.
#define LANEWISE  // LANES is that of packed weights
#include <Python.h>

#include "kernel.h"
#include "pool.h"
#include "vector.h"

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

const char OUT_OF_MEMORY[] = "out of memory";

typedef union {
    int64_t integer;
    double real;
} Word;

static Kernel *kernels;

void register_kernel(Kernel *kernel) {
    kernel->next = kernels;
    kernels = kernel;
}

static bool parse(const Kernel *kernel, PyObject *const *arguments, Py_ssize_t count, Word *words) {
    Py_ssize_t expected = strlen(kernel->signature);
    if (count != expected) {
        PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, got %zd", kernel->name, expected, count);
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        char kind = kernel->signature[i];
        if (kind == 'd') {
            words[i].real = PyFloat_AsDouble(arguments[i]);
            if (words[i].real == -1 && PyErr_Occurred()) return false;
        } else {
            words[i].integer = kind == 'p' && arguments[i] == Py_None ? 0 : PyLong_AsLongLong(arguments[i]);
            if (words[i].integer == -1 && PyErr_Occurred()) return false;
        }
    }
    return true;
}

static PyObject *call_kernel(PyObject *capsule, PyObject *const *arguments, Py_ssize_t count) {
    const Kernel *kernel = PyCapsule_GetPointer(capsule, NULL);
    Word words[MAX_ARGUMENTS];
    if (!parse(kernel, arguments, count, words)) return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    FloatMode callers_mode = enter_default_float_mode();
    Error error = kernel->run(words);
    restore_float_mode(callers_mode);
    PyEval_RestoreThread(thread);

    if (error == OUT_OF_MEMORY) return PyErr_NoMemory();
    if (error) return PyErr_Format(PyExc_ValueError, "%s: %s", kernel->name, error);
    Py_RETURN_NONE;
}

static int add_kernel(PyObject *module, Kernel *kernel) {
    static PyMethodDef method = {"kernel", (PyCFunction)(void (*)(void))call_kernel, METH_FASTCALL, NULL};
    PyObject *capsule = PyCapsule_New(kernel, NULL, NULL);
    PyObject *function = capsule ? PyCFunction_New(&method, capsule) : NULL;
    int status = PyModule_AddObjectRef(module, kernel->name, function);
    Py_XDECREF(function);
    Py_XDECREF(capsule);
    return status;
}

static int fill_module(PyObject *module) {
    for (Kernel *kernel = kernels; kernel; kernel = kernel->next)
        if (add_kernel(module, kernel) < 0) return -1;
    if (PyModule_AddIntConstant(module, "LANES", LANES) < 0) return -1;
    return PyModule_AddStringConstant(module, "BUILD", QUOTE(BUILD));
}

static PyObject *runs_avx2(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    // Every processor with these two has F16C, which not every compiler can ask about.
    return PyBool_FromLong(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
#else
    Py_RETURN_FALSE;
#endif
}

static PyObject *runs_avx512(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    return PyBool_FromLong(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"));
#else
    Py_RETURN_FALSE;
#endif
}

PyMODINIT_FUNC JOIN(PyInit__, BUILD)(void) {
    static PyMethodDef methods[] = {
        {"runs_avx2", runs_avx2, METH_NOARGS, NULL}, {"runs_avx512", runs_avx512, METH_NOARGS, NULL}, {NULL}};
    static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_" QUOTE(BUILD), .m_methods = methods, .m_slots = slots};
    return PyModuleDef_Init(&definition);
}
