/* The core's encoder, for Python. */
#include "kernel.h"

static bool enlarge(Packets *packets, size_t capacity)
{
    if (PyByteArray_Resize(packets->owner, (Py_ssize_t)capacity) < 0)
        return false;
    packets->data = PyByteArray_AS_STRING(packets->owner);
    packets->capacity = capacity;
    return true;
}

static char *spell(char *at, double number)
{
    char *spelt = PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
    at = spelt ? stpcpy(at, spelt) : NULL;
    PyMem_Free(spelt);
    return at;
}

/* No Python code runs before the label has been copied, so the dict keeps it alive. */
static const char *find_label(void *labels, uint64_t guid, size_t *size)
{
    PyObject *key = PyLong_FromUnsignedLongLong(guid), *label = key ? PyDict_GetItemWithError(labels, key) : NULL;
    char *text = NULL;
    Py_ssize_t length = 0;
    if (!label && !PyErr_Occurred())
        PyErr_SetObject(PyExc_KeyError, key);
    Py_XDECREF(key);
    if (!label || PyBytes_AsStringAndSize(label, &text, &length) < 0)
        return NULL;
    *size = (size_t)length;
    return text;
}

PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *records, *labels, *buffer;
    int with_attributes = true, compact = false;
    unsigned long long floor;
    if (!PyArg_ParseTuple(arguments, "SKO!Y|pp:encode", &records, &floor, &PyDict_Type, &labels, &buffer,
                          &with_attributes, &compact))
        return NULL;
    size_t size = (size_t)PyBytes_GET_SIZE(records);
    if (size % sizeof(Record))
        return PyErr_Format(PyExc_ValueError, "%zu bytes are not a whole number of records", size);
    Encoding encoding = {floor, with_attributes, compact, spell, find_label, labels, 0, 0, 0};
    Packets packets = {PyByteArray_AS_STRING(buffer), 0, (size_t)PyByteArray_GET_SIZE(buffer), enlarge, buffer, 0, 0};
    Outcome outcome = ls_encode(&encoding, &packets, PyBytes_AS_STRING(records), size / sizeof(Record));
    if (outcome != ENCODED)
        return outcome == BAD_RECORD ? PyErr_Format(PyExc_IndexError, "a record is of no known form") : NULL;
    return Py_BuildValue("nnnK", (Py_ssize_t)packets.size, (Py_ssize_t)encoding.ended, (Py_ssize_t)encoding.left_out,
                         (unsigned long long)encoding.highest);
}
