/* The kernel's Python type, which has the methods of timeline/twin.py's Ingest. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ingest.h"

typedef struct {
    PyObject_HEAD
    Ingest k;
    bool unusable; /* a scan is under way on another thread, or one ran out of memory */
} Object;

static bool usable(Object *self) {
    if (self->unusable) PyErr_SetString(PyExc_RuntimeError, "the ingest kernel is busy, or has failed");
    return !self->unusable;
}

static PyObject *as_bytes(const void *data, size_t size) { return PyBytes_FromStringAndSize(data, (Py_ssize_t)size); }

/* `texts` is ROLE_TEXTS, which has none for ROLE_NONE. */
static bool set_texts(Ingest *k, PyObject *texts) {
    bool fits = PyTuple_GET_SIZE(texts) == ROLE_COUNT - 1;
    for (int role = 1; fits && role < ROLE_COUNT; role++) {
        PyObject *text = PyTuple_GET_ITEM(texts, role - 1);
        fits = PyBytes_Check(text) && PyBytes_GET_SIZE(text) <= MAX_ROLE_TEXT;
        if (!fits) break;
        k->texts[role].length = PyBytes_GET_SIZE(text);
        memcpy(k->texts[role].bytes, PyBytes_AS_STRING(text), k->texts[role].length);
    }
    if (!fits) PyErr_SetString(PyExc_ValueError, "the roles' texts are not those that the kernel was built for");
    return fits;
}

static bool restore(Ingest *k, const char *state, Py_ssize_t size) {
    if (setjmp(k->out_of_memory)) return PyErr_NoMemory();
    if (!size || restore_state(k, (const uint8_t *)state, size)) return true;
    PyErr_SetString(PyExc_ValueError, "the ingest state is damaged");
    return false;
}

static PyObject *ingest_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *texts;
    unsigned max_open, max_spent, max_intervals;
    const char *state;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O!IIIy#", &PyTuple_Type, &texts, &max_open, &max_spent, &max_intervals, &state, &size))
        return NULL;
    Object *self = (Object *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->k.max_open = max_open;
    self->k.max_spent = max_spent;
    self->k.max_intervals = max_intervals;
    /* The hash of a string differs from one process to the next. */
    self->k.seed = (u64)PyObject_Hash(((PyHeapTypeObject *)type)->ht_name);
    if (!set_texts(&self->k, texts) || !restore(&self->k, state, size)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void ingest_dealloc(Object *self) {
    PyTypeObject *type = Py_TYPE(self);
    free_ingest(&self->k);
    type->tp_free(self);
    Py_DECREF(type);
}

static Py_ssize_t try_scan(Ingest *k, const Py_buffer *data, size_t at, bool big_endian, size_t thread_id_size) {
    if (setjmp(k->out_of_memory)) return -1;
    return (Py_ssize_t)scan(k, data->buf, at, data->len, big_endian, thread_id_size);
}

static PyObject *ingest_scan(Object *self, PyObject *args) {
    Py_buffer data;
    Py_ssize_t at;
    int big_endian, thread_id_size;
    if (!usable(self) || !PyArg_ParseTuple(args, "y*npi", &data, &at, &big_endian, &thread_id_size)) return NULL;
    if (at < 0 || at > data.len || (thread_id_size != 4 && thread_id_size != 8)) {
        PyBuffer_Release(&data);
        return PyErr_Format(PyExc_ValueError, "cannot scan from %zd with %d-byte thread ids", at, thread_id_size);
    }
    self->unusable = true;
    Py_BEGIN_ALLOW_THREADS
    at = try_scan(&self->k, &data, at, big_endian, thread_id_size);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    if (at < 0) return PyErr_NoMemory();
    self->unusable = false;
    return Py_BuildValue("nN", at, as_bytes(self->k.facts.words, self->k.facts.count * sizeof(u64)));
}

static PyObject *ingest_take(Object *self, PyObject *inferences) {
    Rows *rows = &self->k.rows[inferences == Py_True ? INFERENCE_ROWS : OTHER_ROWS];
    PyObject *columns = usable(self) ? PyList_New(BYTE_COUNT + WORD_COUNT) : NULL;
    for (int i = 0; columns && i < BYTE_COUNT + WORD_COUNT; i++) {
        PyObject *column = i < BYTE_COUNT ? as_bytes(rows->bytes[i], rows->count)
                                            : as_bytes(rows->words[i - BYTE_COUNT], rows->count * sizeof(u64));
        if (column) PyList_SET_ITEM(columns, i, column);
        else Py_CLEAR(columns);
    }
    if (columns) rows->count = 0;
    return columns;
}

static PyObject *ingest_waiting(Object *self, PyObject *Py_UNUSED(args)) {
    return usable(self) ? PyLong_FromSize_t(self->k.rows[INFERENCE_ROWS].count + self->k.rows[OTHER_ROWS].count) : NULL;
}

static PyObject *ingest_forget(Object *self, PyObject *args) {
    const char *guids;
    Py_ssize_t size;
    if (!usable(self) || !PyArg_ParseTuple(args, "y#", &guids, &size)) return NULL;
    Ingest *k = &self->k;
    for (u64 guid; size >= (Py_ssize_t)sizeof guid; guids += sizeof guid, size -= sizeof guid) {
        memcpy(&guid, guids, sizeof guid);
        Node *node = find_node(k, guid);
        if (node && node->pool == POOL_PINNED) node->flags |= FLAG_FORGOTTEN;
    }
    for (Node *node = k->pools[POOL_PINNED].oldest; node; node = node->newer) {
        const Node *layer = node->type == ROLE_WORKLOAD ? find_node(k, node->layer) : NULL;
        if (layer) node->flags |= layer->flags & FLAG_FORGOTTEN;
    }
    for (Node *node = k->pools[POOL_PINNED].oldest, *next; node; node = next) {
        next = node->newer;
        if (node->flags & FLAG_FORGOTTEN) remove_node(k, node);
    }
    Py_RETURN_NONE;
}

static PyObject *ingest_counts(Object *self, PyObject *Py_UNUSED(args)) {
    if (!usable(self)) return NULL;
    const Ingest *k = &self->k;
    Tally waiting = {.events = k->event.held != 0};
    for (const Node *node = k->pools[POOL_OPEN].oldest; node; node = node->newer) count_node(&waiting, node);
    u64 counts[COUNTS_COUNT] = {
        [COUNTS_EVICTED_INFERENCES] = k->lost.inferences,
        [COUNTS_EVICTED_EXECUTIONS] = k->lost.executions,
        [COUNTS_STRAY_EVENTS] = k->lost.events,
        [COUNTS_OPEN_INFERENCES] = waiting.inferences,
        [COUNTS_OPEN_EXECUTIONS] = waiting.executions,
        [COUNTS_OPEN_EVENTS] = waiting.events,
        [COUNTS_PINNED] = k->pools[POOL_PINNED].count,
    };
    PyObject *tuple = PyTuple_New(COUNTS_COUNT);
    for (int i = 0; tuple && i < COUNTS_COUNT; i++) {
        PyObject *count = PyLong_FromUnsignedLongLong(counts[i]);
        if (count) PyTuple_SET_ITEM(tuple, i, count);
        else Py_CLEAR(tuple);
    }
    return tuple;
}

static bool try_save(Ingest *k, Words *to) {
    if (setjmp(k->out_of_memory)) return false;
    save_state(k, to);
    return true;
}

static PyObject *ingest_state(Object *self, PyObject *Py_UNUSED(args)) {
    if (!usable(self)) return NULL;
    Words saved = {0};
    PyObject *state = try_save(&self->k, &saved) ? as_bytes(saved.words, saved.count * sizeof(u64)) : PyErr_NoMemory();
    free(saved.words);
    return state;
}

static PyMethodDef methods[] = {
    {"scan", (PyCFunction)ingest_scan, METH_VARARGS, NULL},
    {"take", (PyCFunction)ingest_take, METH_O, NULL},
    {"waiting", (PyCFunction)ingest_waiting, METH_NOARGS, NULL},
    {"forget", (PyCFunction)ingest_forget, METH_VARARGS, NULL},
    {"counts", (PyCFunction)ingest_counts, METH_NOARGS, NULL},
    {"state", (PyCFunction)ingest_state, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, ingest_new}, {Py_tp_dealloc, ingest_dealloc}, {Py_tp_methods, methods}, {0, NULL},
};

static PyType_Spec spec = {
    .name = "layerscope_server.timeline._ingest_kernel.Ingest",
    .basicsize = sizeof(Object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_ingest_kernel", .m_size = -1};

PyMODINIT_FUNC PyInit__ingest_kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Ingest", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
