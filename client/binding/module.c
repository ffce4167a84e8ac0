/* The module, and its calls into Python. */
#include "kernel.h"

PyObject *current_task, *read_options, *decorate, *spell_attribute, *warn_of_lost_attribute;

static PyObject *import_from(const char *module, const char *name)
{
    PyObject *imported = PyImport_ImportModule(module);
    PyObject *value = imported ? PyObject_GetAttrString(imported, name) : NULL;
    Py_XDECREF(imported);
    return value;
}

/* Recording never raises, so an Exception, such as a RecursionError, gives None. A KeyboardInterrupt or
 * SystemExit is the application's own, and gives NULL. */
PyObject *call_back(PyObject *callback, PyObject *const *arguments, size_t count)
{
    Py_INCREF(callback);
    PyObject *result = PyObject_Vectorcall(callback, arguments, count, NULL);
    Py_DECREF(callback);
    if (result || !PyErr_ExceptionMatches(PyExc_Exception))
        return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"encode", encode, METH_VARARGS, "Turn queued records into timeline packets."},
    {"time_collection", (PyCFunction)(void (*)(void))time_collection, METH_FASTCALL, "A callback for gc.callbacks."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "layerscope._span_kernel",
    .m_doc = "Spans, their queue and their encoder.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__span_kernel(void)
{
    const char *slow_paths = "layerscope._spans.slow_paths";
    if (!(current_task = import_from(slow_paths, "current_task")) ||
        !(read_options = import_from(slow_paths, "read_options")) ||
        !(spell_attribute = import_from(slow_paths, "spell_attribute")) ||
        !(warn_of_lost_attribute = import_from(slow_paths, "warn_of_lost_attribute")) ||
        !(attributes_keyword = PyUnicode_InternFromString("attributes")) ||
        !(decorate = import_from(slow_paths, "decorate")) || context_init() < 0)
        return NULL;
    ls_know_labels();
    clock_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &QueueType) < 0 || PyModule_AddType(module, &SiteType) < 0 ||
                   PyModule_AddType(module, &SpanType) < 0 || add_span_methods() < 0))
        Py_CLEAR(module);
    return module;
}
