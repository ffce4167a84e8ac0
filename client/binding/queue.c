/* The queue of records, and the sites that spans are made from. */
#include "kernel.h"

#include <structmember.h>

/* Gives -1 if the application was interrupted while it waited. */
int queue_has_room(Queue *queue, Py_ssize_t count, bool outermost)
{
    while (!queue->closed) {
        Py_ssize_t limit = outermost ? queue->capacity - queue->capacity / 8 : queue->capacity;
        if (length_of(queue) + count <= limit || !length_of(queue))
            return 1;
        if (!is_set(queue->wait))
            break;
        PyObject *answer = call_back(queue->wait, NULL, 0);
        if (!answer)
            return -1;
        bool again = answer == Py_True;
        Py_DECREF(answer);
        if (!again)
            break;
    }
    return 0;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    Py_ssize_t capacity;
    double sample_rate;
    if (!PyArg_ParseTuple(arguments, "nd:Queue", &capacity, &sample_rate))
        return NULL;
    if (!(sample_rate >= 0 && sample_rate <= 1))
        return PyErr_Format(PyExc_ValueError, "the sample rate must be from 0 to 1");
    Queue *queue = (Queue *)type->tp_alloc(type, 0);
    if (!queue)
        return NULL;
    queue->capacity = capacity;
    queue->threshold = (uint64_t)(sample_rate * 4294967296.0);
    queue->next_guid = FIRST_GUID;
    queue->active = true;
    if (!(queue->names = PyDict_New()))
        Py_CLEAR(queue);
    return (PyObject *)queue;
}

static PyObject *queue_close(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Queue *queue = (Queue *)self;
    queue->closed = true;
    ls_free_spares(&queue->records);
    if (queue->names)
        PyDict_Clear(queue->names);
    Py_CLEAR(queue->find_name);
    Py_CLEAR(queue->find_failure);
    Py_CLEAR(queue->wait);
    Py_CLEAR(queue->on_use);
    Py_CLEAR(queue->on_job);
    Py_RETURN_NONE;
}

static void queue_dealloc(PyObject *self)
{
    Py_DECREF(queue_close(self, NULL));
    ls_clear(&((Queue *)self)->records);
    Py_XDECREF(((Queue *)self)->names);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *queue_reset(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Queue *queue = (Queue *)self;
    ls_clear(&queue->records);
    queue->recorded = queue->dropped = queue->sampled_out = queue->busy_lanes = 0;
    queue->active = true;
    queue->epoch++;
    Py_CLEAR(queue->on_job);
    Py_RETURN_NONE;
}

static PyObject *queue_take(PyObject *self, PyObject *argument)
{
    Queue *queue = (Queue *)self;
    Py_ssize_t most = PyLong_AsSsize_t(argument);
    if (most == -1 && PyErr_Occurred())
        return NULL;
    publish(&queue->records); /* The GIL has kept the thread that adds from being half-way. */
    size_t count = ls_ready(&queue->records, (size_t)Py_MAX(most, 0));
    PyObject *records = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Record)));
    if (records)
        ls_take(&queue->records, PyBytes_AS_STRING(records), count);
    if (queue->closed && !length_of(queue))
        ls_clear(&queue->records);
    return records;
}

static PyObject *queue_site(PyObject *self, PyObject *arguments)
{
    Site *site = (Site *)SiteType.tp_alloc(&SiteType, 0);
    if (!site)
        return NULL;
    site->queue = (Queue *)Py_NewRef(self);
    if (!(site->boundary = PyTuple_New(0)) ||
        !PyArg_ParseTuple(arguments, "iKKKi:site", &site->kind, &site->network, &site->entity, &site->subject,
                          &site->slot))
        Py_CLEAR(site);
    return (PyObject *)site;
}

/* `span(name=...)`: the options are the other keywords. */
static PyObject *span_by_keyword(PyObject *self, PyObject *const *values, PyObject *keywords)
{
    PyObject *options = PyDict_New(), *name = NULL, *span = NULL;
    for (Py_ssize_t at = 0; options && keywords && at < PyTuple_GET_SIZE(keywords); at++) {
        PyObject *keyword = PyTuple_GET_ITEM(keywords, at);
        if (PyUnicode_CompareWithASCIIString(keyword, "name") == 0)
            name = values[at];
        else if (PyDict_SetItem(options, keyword, values[at]) < 0)
            Py_CLEAR(options);
    }
    if (!options)
        return NULL;
    PyObject *method = name ? PyObject_GetAttrString(self, "span") : NULL;
    if (method)
        span = PyObject_VectorcallDict(method, &name, 1, options);
    else if (!name)
        PyErr_SetString(PyExc_TypeError, "span() missing 1 required positional argument: 'name'");
    Py_XDECREF(method);
    Py_DECREF(options);
    return span;
}

static PyObject *queue_span(PyObject *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    Queue *queue = (Queue *)self;
    if (count == 0)
        return span_by_keyword(self, arguments, keywords);
    if (count > 1)
        return PyErr_Format(PyExc_TypeError, "span() takes 1 positional argument but %zd were given", count);
    if (queue->closed)
        return span_new(NULL, arguments + 1, keywords);
    PyObject *site = PyUnicode_CheckExact(arguments[0]) ? PyDict_GetItemWithError(queue->names, arguments[0]) : NULL;
    if (site || !is_set(queue->find_name))
        site = Py_NewRef(site ? site : Py_None);
    else if (!(site = call_back(queue->find_name, arguments, 1)))
        return NULL;
    PyObject *span = span_new(Py_IS_TYPE(site, &SiteType) ? (Site *)site : NULL, arguments + 1, keywords);
    Py_DECREF(site);
    return span;
}

static Py_ssize_t queue_length(PyObject *self) { return length_of((Queue *)self); }

#define MEMBER(owner, name, type, flags) {#name, type, offsetof(owner, name), flags, NULL}
#define WITH_KEYWORDS(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS

static PyMemberDef queue_members[] = {
    MEMBER(Queue, capacity, T_PYSSIZET, 0),
    MEMBER(Queue, active, T_BOOL, 0),
    MEMBER(Queue, measures_usage, T_BOOL, 0),
    MEMBER(Queue, closed, T_BOOL, READONLY),
    MEMBER(Queue, recorded, T_ULONGLONG, READONLY),
    MEMBER(Queue, dropped, T_ULONGLONG, READONLY),
    MEMBER(Queue, sampled_out, T_ULONGLONG, READONLY),
    MEMBER(Queue, next_guid, T_ULONGLONG, READONLY),
    MEMBER(Queue, lanes_used, T_INT, READONLY),
    MEMBER(Queue, names, T_OBJECT, READONLY),
    MEMBER(Queue, find_name, T_OBJECT, 0),
    MEMBER(Queue, find_failure, T_OBJECT, 0),
    MEMBER(Queue, wait, T_OBJECT, 0),
    MEMBER(Queue, on_use, T_OBJECT, 0),
    MEMBER(Queue, on_job, T_OBJECT, 0),
    MEMBER(Queue, job, T_ULONGLONG, 0),
    {0},
};

static PyMethodDef queue_methods[] = {
    {"span", WITH_KEYWORDS(queue_span),
     "span($self, name, *, parent=None, start_ns=None, end_ns=None, device_time=False, attributes=None)\n--\n\n"
     "A fresh span for a stretch of code."},
    {"site", queue_site, METH_VARARGS, NULL},
    {"take", queue_take, METH_O, NULL},
    {"close", queue_close, METH_NOARGS, NULL},
    {"reset", queue_reset, METH_NOARGS, NULL},
    {0},
};

static PySequenceMethods queue_as_sequence = {.sq_length = queue_length};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "layerscope._span_kernel.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_new = queue_new,
    .tp_dealloc = queue_dealloc,
    .tp_as_sequence = &queue_as_sequence,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = queue_methods,
    .tp_members = queue_members,
};

static PyObject *site_open(PyObject *self, PyObject *const *values, Py_ssize_t count, PyObject *keywords)
{
    if (count)
        return PyErr_Format(PyExc_TypeError, "this takes only keyword arguments; as a decorator, call it first");
    return span_new((Site *)self, values, keywords);
}

static PyObject *site_get_boundary(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(((Site *)self)->boundary);
}

static int site_set_boundary(PyObject *self, PyObject *sites, void *Py_UNUSED(closure))
{
    bool valid = sites && PyTuple_CheckExact(sites);
    for (Py_ssize_t at = 0; valid && at < PyTuple_GET_SIZE(sites); at++)
        valid = Py_IS_TYPE(PyTuple_GET_ITEM(sites, at), &SiteType);
    if (!valid) {
        PyErr_SetString(PyExc_TypeError, "a boundary is a tuple of sites");
        return -1;
    }
    Py_SETREF(((Site *)self)->boundary, Py_NewRef(sites));
    return 0;
}

static void site_dealloc(PyObject *self)
{
    Py_XDECREF(((Site *)self)->boundary);
    Py_XDECREF(((Site *)self)->queue);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef site_members[] = {
    MEMBER(Site, queue, T_OBJECT, READONLY),
    MEMBER(Site, network, T_ULONGLONG, READONLY),
    MEMBER(Site, entity, T_ULONGLONG, READONLY),
    MEMBER(Site, unloaded, T_BOOL, 0),
    MEMBER(Site, on_parents_thread, T_BOOL, 0),
    {0},
};

static PyGetSetDef site_properties[] = {
    {"boundary", site_get_boundary, site_set_boundary, NULL, NULL},
    {0},
};

static PyMethodDef site_methods[] = {
    {"open", WITH_KEYWORDS(site_open),
     "open($self, *, parent=None, start_ns=None, end_ns=None, device_time=False, attributes=None)\n--\n\n"
     "A fresh span."},
    {0},
};

PyTypeObject SiteType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "layerscope._span_kernel.Site",
    .tp_basicsize = sizeof(Site),
    .tp_dealloc = site_dealloc,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = site_methods,
    .tp_members = site_members,
    .tp_getset = site_properties,
};
