/* The span's `__enter__` and `__exit__`.
 *
 * A `with` statement binds both. For ordinary methods that makes two objects which the cycle collector tracks,
 * and costs more than the rest of a span. These are bound from a free list, and are not tracked.
 */
#include "kernel.h"

#include <stddef.h>

typedef struct Method {
    PyObject_HEAD
    vectorcallfunc call;
    union {
        Span *span; /* NULL in the two that the class holds. */
        struct Method *next_free;
    };
} Method;

static Method *free_methods;
static int free_method_count;

/* The span that a call is for, if it has `expected` arguments besides. */
static inline Span *receiver(PyObject *self, PyObject *const *arguments, Py_ssize_t count, Py_ssize_t expected)
{
    Span *span = ((Method *)self)->span;
    if (span && count == expected)
        return span;
    if (!span && count == expected + 1 && Py_IS_TYPE(arguments[0], &SpanType))
        return (Span *)arguments[0];
    return (Span *)PyErr_Format(PyExc_TypeError, "expected a span and %zd more positional arguments", expected);
}

static PyObject *call_enter(PyObject *self, PyObject *const *arguments, size_t flags, PyObject *keywords)
{
    Span *span = receiver(self, arguments, keywords ? -1 : PyVectorcall_NARGS(flags), 0);
    return span ? span_enter(span) : NULL;
}

static PyObject *call_exit(PyObject *self, PyObject *const *arguments, size_t flags, PyObject *keywords)
{
    Py_ssize_t count = keywords ? -1 : PyVectorcall_NARGS(flags);
    Span *span = receiver(self, arguments, count, 3);
    return span ? span_exit(span, arguments[count - 3]) : NULL;
}

static inline PyObject *method_new(PyTypeObject *type, vectorcallfunc call, PyObject *span)
{
    Method *method = free_methods;
    if (method) {
        free_methods = method->next_free;
        free_method_count--;
    } else if (!(method = PyObject_Malloc(sizeof(Method)))) {
        return PyErr_NoMemory();
    }
    method->call = call;
    method->span = (Span *)Py_XNewRef(span);
    return PyObject_Init((PyObject *)method, type);
}

static PyObject *method_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    if (((Method *)self)->span || !instance || !Py_IS_TYPE(instance, &SpanType))
        return Py_NewRef(self);
    return method_new(Py_TYPE(self), ((Method *)self)->call, instance);
}

static void method_dealloc(PyObject *self)
{
    Method *method = (Method *)self;
    Span *span = method->span;
    if (free_method_count < MAX_FREE) {
        method->next_free = free_methods;
        free_methods = method;
        free_method_count++;
    } else {
        PyObject_Free(method);
    }
    Py_XDECREF(span);
}

static PyTypeObject MethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "layerscope._span_kernel.Method",
    .tp_basicsize = sizeof(Method),
    .tp_dealloc = method_dealloc,
    .tp_vectorcall_offset = offsetof(Method, call),
    .tp_call = PyVectorcall_Call,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_descr_get = method_bind,
};

static int add_method(const char *name, vectorcallfunc call)
{
    PyObject *method = method_new(&MethodType, call, NULL);
    int status = method ? PyDict_SetItemString(SpanType.tp_dict, name, method) : -1;
    Py_XDECREF(method);
    PyType_Modified(&SpanType);
    return status;
}

int add_span_methods(void)
{
    if (PyType_Ready(&MethodType) < 0 || add_method("__enter__", call_enter) < 0)
        return -1;
    return add_method("__exit__", call_exit);
}
