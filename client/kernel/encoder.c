/* Turns queued records into timeline packets. A test holds its bytes to the schemas. */
#include "kernel.h"

#include <stddef.h>

enum { HEADER_SIZE = 8, PACKET_SIZE = 4096, TIMELINE = 0x04010000 };
#define ATTRIBUTES 0xF0100000u
enum { ENTITY_SIZE = 12, LINK_SIZE = 40, EVENT_SIZE = 24, MARK_SIZE = EVENT_SIZE + LINK_SIZE };
enum { ENTITY_ID = 1, LINK_ID = 3, EVENT_ID = 4 };
enum { RETENTION = 0, EXECUTION_LINK = 1, LABEL_LINK = 3 };

/* The GUIDs of labels and event classes, read from the protocol's packing.py. */
static struct {
    uint64_t type, child, execution_of, workload, backend, task, failed, device_time, start, end;
    uint64_t types[LOAD + 1], lanes[LANES];
} known;

uint64_t unknown_failure;

static inline char *put32(char *at, uint32_t value) { return (char *)memcpy(at, &value, 4) + 4; }
static inline char *put64(char *at, uint64_t value) { return (char *)memcpy(at, &value, 8) + 8; }

static inline char *put_link(char *at, uint32_t kind, uint64_t guid, uint64_t head, uint64_t tail, uint64_t attribute)
{
    at = put32(put32(at, LINK_ID), kind);
    return put64(put64(put64(put64(at, guid), head), tail), attribute);
}

static inline char *put_typed(char *at, uint64_t guid, uint64_t type)
{
    return put_link(put64(put32(at, ENTITY_ID), guid), LABEL_LINK, guid + 1, guid, type, known.type);
}

static inline char *put_mark(char *at, const Record *record, uint64_t event, uint64_t event_class)
{
    at = put64(put32(put64(put32(at, EVENT_ID), record->time), record->thread), event);
    return put_link(at, EXECUTION_LINK, event + 1, record->guid, event, event_class);
}

typedef struct {
    PyObject *buffer;
    Py_ssize_t size;   /* Written so far. */
    Py_ssize_t header; /* Where the open packet starts, or -1. */
    uint32_t type;
} Packets;

static inline void commit(Packets *packets)
{
    if (packets->header >= 0) {
        char *header = PyByteArray_AS_STRING(packets->buffer) + packets->header;
        put32(put32(header, packets->type), (uint32_t)(packets->size - packets->header - HEADER_SIZE));
        packets->header = -1;
    }
}

/* The place for `size` bytes of messages, in one packet. */
static inline char *reserve(Packets *packets, Py_ssize_t size)
{
    if (packets->size + HEADER_SIZE + size > PyByteArray_GET_SIZE(packets->buffer) &&
        PyByteArray_Resize(packets->buffer, packets->size + PACKET_SIZE + size) < 0)
        return NULL;
    if (packets->header < 0 || packets->size - packets->header + size > PACKET_SIZE) {
        commit(packets);
        packets->header = packets->size;
        packets->size += HEADER_SIZE;
    }
    packets->size += size;
    return PyByteArray_AS_STRING(packets->buffer) + packets->size - size;
}

static inline bool write_start(Packets *packets, const Record *record, uint64_t floor)
{
    uint64_t guid = record->guid;
    bool nested = record->head && record->head >= floor;
    int links = 2 + nested + !!record->lane + !!record->device;
    char *at = reserve(packets, ENTITY_SIZE + links * LINK_SIZE + MARK_SIZE);
    if (!at)
        return false;
    at = put_typed(at, guid, known.types[record->kind]);
    if (nested)
        at = put_link(at, RETENTION, guid + 2, record->head, guid, known.child);
    at = put_link(at, RETENTION, guid + 3, record->subject, guid, known.execution_of);
    if (record->lane)
        at = put_link(at, LABEL_LINK, guid + 4, guid, known.lanes[record->lane - 1], known.task);
    if (record->device)
        at = put_link(at, LABEL_LINK, guid + 5, guid, known.device_time, known.device_time);
    put_mark(at, record, guid + 6, known.start);
    return true;
}

static inline bool write_end(Packets *packets, const Record *record)
{
    char *at = reserve(packets, (record->subject ? LINK_SIZE : 0) + MARK_SIZE);
    if (!at)
        return false;
    if (record->subject)
        at = put_link(at, LABEL_LINK, record->guid + 8, record->guid, record->subject, known.failed);
    put_mark(at, record, record->guid + 9, known.end);
    return true;
}

/* In a packet of its own, as Arm NN has it. */
static bool write_workload(Packets *packets, const Record *record, PyObject *labels)
{
    PyObject *label = NULL;
    char *text = NULL, *at = NULL;
    Py_ssize_t size = 0;
    if (record->head) {
        PyObject *key = PyLong_FromUnsignedLongLong(record->head);
        label = key ? Py_XNewRef(PyDict_GetItemWithError(labels, key)) : NULL;
        if (!label && !PyErr_Occurred())
            PyErr_SetObject(PyExc_KeyError, key);
        Py_XDECREF(key);
    }
    commit(packets);
    if (!record->head || (label && PyBytes_AsStringAndSize(label, &text, &size) == 0))
        at = reserve(packets, ENTITY_SIZE + 2 * LINK_SIZE + (label ? size + LINK_SIZE : 0));
    if (at) {
        at = put_typed(at, record->guid, known.workload);
        if (label) {
            memcpy(at, text, size);
            at = put_link(at + size, LABEL_LINK, record->guid + 2, record->guid, record->head, known.backend);
        }
        put_link(at, RETENTION, record->guid + 3, record->subject, record->guid, known.child);
        commit(packets);
    }
    Py_XDECREF(label);
    return at;
}

static bool write_attribute(Packets *packets, const Piece *last, char *text, Py_ssize_t size)
{
    if (last->letter == 'f' && size >= (Py_ssize_t)sizeof(double)) {
        double number;
        memcpy(&number, text + (size -= sizeof number), sizeof number);
        char *spelt = PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
        if (!spelt)
            return false;
        size = stpcpy(text + size, spelt) - text;
        PyMem_Free(spelt);
    }
    char head[24] = {last->letter};
    Py_ssize_t head_size = put_decimal(head + 2, last->guid) + 1 - head;
    char *at = reserve(packets, head_size + size + 1);
    if (at) {
        text[size] = 0;
        memcpy((char *)memcpy(at, head, head_size) + head_size, text, size + 1);
    }
    return at;
}

static bool write_attributes(Packets *packets, const char *records, Py_ssize_t size, uint64_t floor)
{
    char text[MAX_TEXT + 2 * PIECE_TEXT]; /* With room for a whole piece, or for a float's digits. */
    Py_ssize_t held = 0;
    for (const char *at = records; at < records + size; at += sizeof(Piece)) {
        if (at[offsetof(Piece, kind)] != ATTRIBUTE)
            continue;
        Piece piece;
        memcpy(&piece, at, sizeof piece);
        if (piece.root < floor)
            continue;
        memcpy(text + held, piece.text, PIECE_TEXT);
        if (piece.length > PIECE_TEXT || (held += piece.length) > MAX_TEXT)
            return PyErr_Format(PyExc_IndexError, "an attribute's records are too long");
        if (!piece.more && piece.letter && !write_attribute(packets, &piece, text, held))
            return false;
        held *= piece.more;
    }
    commit(packets);
    return true;
}

PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *records, *labels;
    Packets packets = {.header = -1, .type = ATTRIBUTES};
    int with_attributes = true;
    unsigned long long floor, highest = 0;
    if (!PyArg_ParseTuple(arguments, "SKO!Y|p:encode", &records, &floor, &PyDict_Type, &labels, &packets.buffer,
                          &with_attributes))
        return NULL;
    Py_ssize_t size = PyBytes_GET_SIZE(records), ended = 0, left_out = 0;
    if (size % sizeof(Record))
        return PyErr_Format(PyExc_ValueError, "%zd bytes are not a whole number of records", size);
    bool written = !with_attributes || write_attributes(&packets, PyBytes_AS_STRING(records), size, floor);
    packets.type = TIMELINE;
    for (Py_ssize_t at = 0; written && at < size; at += sizeof(Record)) {
        Record record;
        memcpy(&record, PyBytes_AS_STRING(records) + at, sizeof record);
        highest = Py_MAX(highest, record.guid);
        if (record.root < floor || record.kind == ATTRIBUTE) {
            left_out += record.kind == END;
        } else if (record.kind == END) {
            ended++;
            written = write_end(&packets, &record);
        } else if (record.kind == WORKLOAD) {
            written = write_workload(&packets, &record, labels);
        } else if (record.kind <= LOAD && record.lane <= LANES) {
            written = write_start(&packets, &record, floor);
        } else {
            written = PyErr_Format(PyExc_IndexError, "a record has kind %d and lane %d", record.kind, record.lane);
        }
    }
    if (!written)
        return NULL;
    commit(&packets);
    return Py_BuildValue("nnnK", packets.size, ended, left_out, highest);
}

/* Takes the reference. */
static bool read_guid(PyObject *value, uint64_t *guid)
{
    if (!value)
        return false;
    *guid = PyLong_AsUnsignedLongLong(value);
    Py_DECREF(value);
    return !PyErr_Occurred();
}

int encoder_init(void)
{
    const struct {
        const char *text;
        uint64_t *guid;
    } labels[] = {
        {"type", &known.type},
        {"child", &known.child},
        {"execution_of", &known.execution_of},
        {"workload", &known.workload},
        {"backendId", &known.backend},
        {"task", &known.task},
        {"failed", &known.failed},
        {"device_time", &known.device_time},
        {"workload_execution", &known.types[EXECUTION]},
        {"inference", &known.types[INFERENCE]},
        {"network_load", &known.types[LOAD]},
    };
    const char *wire = "layerscope_protocol.packing";
    PyObject *guids = import_from(wire, "GUIDS"), *lanes = guids ? import_from(wire, "LANE_GUIDS") : NULL;
    bool read = lanes && read_guid(import_from(wire, "START_OF_LIFE"), &known.start) &&
                read_guid(import_from(wire, "END_OF_LIFE"), &known.end);
    for (size_t at = 0; read && at < sizeof labels / sizeof *labels; at++)
        read = read_guid(PyMapping_GetItemString(guids, labels[at].text), labels[at].guid);
    for (int lane = 0; read && lane < LANES; lane++)
        read = read_guid(PySequence_GetItem(lanes, lane), &known.lanes[lane]);
    unknown_failure = known.failed;
    Py_XDECREF(guids);
    Py_XDECREF(lanes);
    return read ? 0 : -1;
}
