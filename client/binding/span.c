/* The span as a Python object: making it, freeing it, and calling it. */
#include "kernel.h"

PyObject *attributes_keyword;
static Span *free_spans;
static int free_span_count;

Span *span_allocate(Site *site)
{
    Span *span = free_spans;
    if (span) {
        free_spans = span->inner;
        free_span_count--;
    } else if (!(span = PyObject_Malloc(sizeof(Span)))) {
        return (Span *)PyErr_NoMemory();
    }
    /* Field by field: compilers clear a whole struct of this size with an instruction that is slow to start. */
    span->site = (Site *)Py_XNewRef(site);
    span->given_parent = span->outer = span->inference = span->again = span->earlier = span->inner = NULL;
    span->attributes = NULL;
    span->start = span->end = -1;
    span->guid = span->head = 0;
    span->workloads = 0;
    span->fate = span->lane = 0;
    span->device = span->invalid = span->open = span->visible = span->owns_lane = span->job = span->measured = false;
    return (Span *)PyObject_Init((PyObject *)span, &SpanType);
}

PyObject *span_new(Site *site, PyObject *const *values, PyObject *keywords)
{
    Span *span = span_allocate(site);
    if (!span || !keywords)
        return (PyObject *)span;
    /* Keywords that are written out are interned. */
    if (PyTuple_GET_SIZE(keywords) == 1 && PyTuple_GET_ITEM(keywords, 0) == attributes_keyword &&
        PyDict_CheckExact(values[0])) {
        span->attributes = Py_NewRef(values[0]);
        return (PyObject *)span;
    }
    PyObject *options = PyObject_Vectorcall(read_options, values, 0, keywords), *parent, *attributes;
    long long start, end;
    int device, valid;
    if (options && PyArg_ParseTuple(options, "OLLppO", &parent, &start, &end, &device, &valid, &attributes)) {
        span->attributes = PyDict_CheckExact(attributes) ? Py_NewRef(attributes) : NULL;
        span->given_parent = Py_IS_TYPE(parent, &SpanType) ? (Span *)Py_NewRef(parent) : NULL;
        span->start = start;
        span->end = end;
        span->device = device;
        span->invalid = !valid;
    } else {
        Py_CLEAR(span);
    }
    Py_XDECREF(options);
    return (PyObject *)span;
}

static void leave_outer(Span *span)
{
    if (span->outer && span->outer->inner == span)
        span->outer->inner = NULL;
}

/* Drop a reference, but put the span on the `doomed` list if it is the last. */
static void release(Span **reference, Span **doomed)
{
    Span *span = *reference;
    if (!span)
        return;
    *reference = NULL;
    if (Py_REFCNT(span) > 1) {
        Py_DECREF(span);
        return;
    }
    leave_outer(span);
    span->inner = *doomed;
    *doomed = span;
}

static void release_relatives(Span *span, Span **doomed)
{
    release(&span->outer, doomed);
    release(&span->inference, doomed);
    release(&span->given_parent, doomed);
    release(&span->again, doomed);
    release(&span->earlier, doomed);
}

/* A chain of spans can be longer than the C stack is deep, so this does not recurse along it. */
static void span_dealloc(PyObject *self)
{
    Span *span = (Span *)self, *doomed = NULL;
    Site *site = span->site;
    PyObject *attributes = span->attributes;
    leave_outer(span);
    release_relatives(span, &doomed);
    while (doomed) {
        Span *next = doomed;
        doomed = next->inner;
        release_relatives(next, &doomed);
        Py_DECREF(next);
    }
    if (free_span_count < MAX_FREE) {
        span->inner = free_spans;
        free_spans = span;
        free_span_count++;
    } else {
        PyObject_Free(span);
    }
    Py_XDECREF(site);
    Py_XDECREF(attributes);
}

static PyObject *span_call(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *positional_only[] = {"", NULL};
    Site *site = ((Span *)self)->site;
    PyObject *function;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O:Span", positional_only, &function))
        return NULL;
    PyObject *open = site && !site->queue->closed ? PyObject_GetAttrString((PyObject *)site, "open")
                                                  : Py_NewRef(Py_None);
    PyObject *attributes = ((Span *)self)->attributes; /* If it is NULL, the arguments end there. */
    PyObject *timed = open ? PyObject_CallFunctionObjArgs(decorate, open, function, attributes, NULL) : NULL;
    Py_XDECREF(open);
    return timed;
}

static PyMethodDef span_methods[] = {
    {"set", (PyCFunction)(void (*)(void))span_set, METH_FASTCALL,
     "set($self, key, value, /)\n--\n\nGive the span an attribute."},
    {0},
};

PyTypeObject SpanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "layerscope._span_kernel.Span",
    .tp_doc = "A context manager that times its block, or a decorator that times each call.",
    .tp_basicsize = sizeof(Span),
    .tp_dealloc = span_dealloc,
    .tp_call = span_call,
    .tp_methods = span_methods,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};
