/* A span's attributes, as records. Plain values are spelt here, and any other by Python. */
#include "kernel.h"

/* Gives the end of the copy, or NULL unless the object is short ASCII text with no NUL. */
static inline char *put_plain(char *at, PyObject *text, Py_ssize_t most)
{
    if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT_ASCII(text) || PyUnicode_GET_LENGTH(text) > most)
        return NULL;
    const char *end = at + PyUnicode_GET_LENGTH(text);
    for (const char *from = PyUnicode_DATA(text); (*at = *from); from++)
        at++;
    return at == end ? at : NULL;
}

/* Gives the end of the text, or NULL if the value is not plain. */
static inline char *put_value(char *at, PyObject *value, char *letter)
{
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        *letter = 'i';
        *at = '-';
        return overflow ? NULL : put_decimal(at + (number < 0), number < 0 ? -(uint64_t)number : (uint64_t)number);
    }
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        *letter = 'f';
        return (char *)memcpy(at, &number, sizeof number) + sizeof number;
    }
    *letter = PyBool_Check(value) ? 'b' : 's';
    return PyBool_Check(value) ? stpcpy(at, value == Py_True ? "true" : "false") : put_plain(at, value, MAX_VALUE);
}

static inline bool is_sent(const Span *span)
{
    return span->guid && !span->site->queue->closed && span->epoch == span->site->queue->epoch;
}

static int lose(Span *span)
{
    if (span->open)
        spoil(span->site->kind == EXECUTION && span->inference ? span->inference : span);
    PyObject *result = call_back(warn_of_lost_attribute, NULL, 0);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int send(Span *span, char letter, char *text, Py_ssize_t size)
{
    Queue *queue = span->site->queue;
    Py_ssize_t count = (size + PIECE_TEXT - 1) / PIECE_TEXT;
    int room = length_of(queue) + count <= queue->capacity ? 1 : queue_has_room(queue, count, false);
    if (room < 0 || !is_sent(span))
        return Py_MIN(room, 0);
    return room && push_attribute(span, letter, text, size) ? 0 : lose(span);
}

static int add_unusual(Span *span, PyObject *key, PyObject *value)
{
    PyObject *pair[] = {Py_NewRef(key), Py_NewRef(value)}, *spelt = call_back(spell_attribute, pair, 2);
    int status = spelt ? 0 : -1;
    char letter, text[MAX_TEXT + PIECE_TEXT];
    const char *given;
    Py_ssize_t size;
    if (spelt && spelt != Py_None && !PyArg_ParseTuple(spelt, "cy#", &letter, &given, &size))
        status = -1;
    else if (spelt && spelt != Py_None && size <= MAX_TEXT)
        status = send(span, letter, memcpy(text, given, size), size);
    Py_XDECREF(spelt);
    Py_DECREF(pair[0]);
    Py_DECREF(pair[1]);
    return status;
}

/* Gives -1 if the application was interrupted. */
static inline int add_attribute(Span *span, PyObject *key, PyObject *value)
{
    char text[MAX_KEY + 1 + MAX_VALUE + PIECE_TEXT], letter, *end;
    if (!is_sent(span))
        return 0;
    if ((end = put_plain(text, key, MAX_KEY)) && end > text) {
        *end++ = 0;
        if ((end = put_value(end, value, &letter)))
            return send(span, letter, text, end - text);
    }
    return add_unusual(span, key, value);
}

int add_attributes(Span *span)
{
    PyObject *attributes = Py_NewRef(span->attributes), *key, *value;
    int status = 0;
    for (Py_ssize_t at = 0; !status && PyDict_Next(attributes, &at, &key, &value);)
        status = add_attribute(span, key, value);
    Py_DECREF(attributes);
    return status;
}

PyObject *span_set(PyObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    Span *span = (Span *)self;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "set() takes a key and a value, but %zd arguments were given", count);
    if (span->fate != NEW)
        return add_attribute(span, arguments[0], arguments[1]) < 0 ? NULL : Py_NewRef(Py_None);
    if (!span->site || !PyUnicode_CheckExact(arguments[0]))
        Py_RETURN_NONE;
    /* The dict that it was given is the application's. */
    PyObject *own = span->attributes ? PyDict_Copy(span->attributes) : PyDict_New();
    if (!own || PyDict_SetItem(own, arguments[0], arguments[1]) < 0) {
        Py_XDECREF(own);
        return NULL;
    }
    Py_XSETREF(span->attributes, own);
    Py_RETURN_NONE;
}
