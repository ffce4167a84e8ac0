/* The queue of span records and their encoder, which the Python binding and the C library share. It has no Python.
 *
 * The rules are stated in its twins: span_records.py, span_encoder.py and compact.py in layerscope_protocol.
 */
#ifndef LAYERSCOPE_CORE_H
#define LAYERSCOPE_CORE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "layerscope's client needs a little-endian machine"
#endif

#pragma GCC visibility push(hidden)

/* As in span_records.py. */
enum { EXECUTION, INFERENCE, LOAD, END, WORKLOAD, ATTRIBUTE };
enum { GUID_STRIDE = 11, LANES = 64 };
#define FIRST_GUID (UINT64_C(1) << 40)

typedef struct {
    uint64_t guid, root, head, subject, time;
    uint32_t thread;
    uint8_t kind, lane;
    uint16_t device;
} Record;

/* An ATTRIBUTE record. */
enum { PIECE_TEXT = 28 };

typedef struct {
    uint64_t guid, root;
    char text[PIECE_TEXT];
    uint8_t kind, length;
    char letter; /* The attribute's kind, or 0 if it is to be passed over. */
    bool more;
} __attribute__((may_alias)) Piece;

/* As in attributes.py. A character may take six bytes, as a lone surrogate does. */
enum { MAX_KEY = 64, MAX_VALUE = 256, MAX_TEXT = 6 * (MAX_KEY + MAX_VALUE) + 1 };

/* The clock of Python's time.monotonic_ns. */
static inline int64_t now(void)
{
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Gives the end of the digits, of which there are 20 at most. */
static inline char *put_decimal(char *at, uint64_t value)
{
    int count = 1;
    for (uint64_t limit = 10; count < 20 && value >= limit; limit *= 10)
        count++;
    for (char *digit = at + count; digit > at; value /= 10)
        *--digit = (char)('0' + value % 10);
    return at + count;
}

/* queue.c */

/* Under malloc's threshold for mmap, so that a chunk costs no system call. */
enum { CHUNK_RECORDS = 1024, CACHE_LINE = 64 };

typedef struct Chunk {
    struct Chunk *next;
    Record records[CHUNK_RECORDS];
} Chunk;

/* One thread adds to it while one other takes, and neither waits. All zeros is an empty one. Its counts wrap round. */
typedef struct {
    Chunk *last;
    unsigned room; /* In `last`. */
    size_t pushed;
    _Atomic size_t published;
    char apart[CACHE_LINE];
    Chunk *first;
    unsigned used; /* Of `first`. */
    _Atomic size_t taken;
    _Atomic(Chunk *) spare;
    _Atomic unsigned spares;
} Records;

bool ls_grow(Records *queue);

/* The place for one more record, or NULL if there is no memory. It can be taken once it is published. */
static inline Record *push_record(Records *queue)
{
    if (!queue->room && !ls_grow(queue))
        return NULL;
    queue->pushed++;
    return &queue->last->records[CHUNK_RECORDS - queue->room--];
}

static inline void publish(Records *queue)
{
    atomic_store_explicit(&queue->published, queue->pushed, memory_order_release);
}

/* For the thread that adds. */
static inline size_t records_held(Records *queue)
{
    return queue->pushed - atomic_load_explicit(&queue->taken, memory_order_relaxed);
}

/* `text` is the key, a NUL and the value, and has room for one more piece. Gives false if there is no memory. */
bool ls_push_attribute(Records *queue, uint64_t guid, uint64_t root, char letter, char *text, size_t size);

/* How many published records there are, up to `most`, or more if an attribute would be cut in two. */
size_t ls_ready(Records *queue, size_t most);

/* Copies that many out, and drops them. */
void ls_take(Records *queue, void *to, size_t count);

/* These two are for when no other thread uses the queue. The second leaves it empty. */
void ls_free_spares(Records *queue);
void ls_clear(Records *queue);

/* packets.c */

enum { HEADER_SIZE = 8, PACKET_SIZE = 4096, TIMELINE = 0x04010000 };
#define ATTRIBUTES 0xF0100000u
#define SPANS 0xF0110000u
enum { ENTITY_SIZE = 12, LINK_SIZE = 40, EVENT_SIZE = 24, MARK_SIZE = EVENT_SIZE + LINK_SIZE };
enum { LABEL_ID, ENTITY_ID, EVENT_CLASS_ID, LINK_ID, EVENT_ID };
enum { RETENTION = 0, EXECUTION_LINK = 1, LABEL_LINK = 3 };

/* The GUIDs of labels and event classes. `ls_know_labels` fills them in, before anything is encoded. */
typedef struct {
    uint64_t type, child, execution_of, workload, backend, task, failed, device_time, start, end;
    uint64_t types[LOAD + 1], lanes[LANES];
} Known;

extern Known ls_known;
void ls_know_labels(void);
uint64_t ls_static_guid(const char *text, size_t size);

/* Packets, back to back in a buffer that is its owner's. */
typedef struct Packets {
    char *data;
    size_t size, capacity;
    bool (*enlarge)(struct Packets *packets, size_t capacity); /* Sets `data`, and at least that capacity. */
    void *owner;
    uint32_t type;   /* Of the packet that is open. */
    size_t open_for; /* Its size so far, with its header, or 0 if none is. */
} Packets;

/* The place for `size` bytes in one packet of this type, or NULL if there is no memory. */
char *ls_reserve(Packets *packets, uint32_t type, size_t size);
void ls_commit(Packets *packets);

static inline char *put32(char *at, uint32_t value) { return (char *)memcpy(at, &value, 4) + 4; }
static inline char *put64(char *at, uint64_t value) { return (char *)memcpy(at, &value, 8) + 8; }

static inline char *put_link(char *at, uint32_t kind, uint64_t guid, uint64_t head, uint64_t tail, uint64_t attribute)
{
    at = put32(put32(at, LINK_ID), kind);
    return put64(put64(put64(put64(at, guid), head), tail), attribute);
}

/* These two also use the GUID after the one that they are given. */
static inline char *put_typed(char *at, uint64_t guid, uint64_t type)
{
    return put_link(put64(put32(at, ENTITY_ID), guid), LABEL_LINK, guid + 1, guid, type, ls_known.type);
}

static inline char *put_mark(char *at, const Record *record, uint64_t event, uint64_t event_class)
{
    at = put64(put32(put64(put32(at, EVENT_ID), record->time), record->thread), event);
    return put_link(at, EXECUTION_LINK, event + 1, record->guid, event, event_class);
}

/* encoder.c */

enum { LONGEST_FLOAT = 32 };

typedef struct {
    uint64_t floor; /* Whatever belongs to a root below this is left out. */
    bool with_attributes, compact;
    /* Writes at most LONGEST_FLOAT characters, and gives their end, or NULL if it fails. */
    char *(*spell)(char *at, double number);
    /* Gives the label message of a backend that a WORKLOAD record names, or NULL if it fails. */
    const char *(*find_label)(void *labels, uint64_t guid, size_t *size);
    void *labels;
    /* These add up over calls. */
    size_t ended, left_out;
    uint64_t highest;
} Encoding;

typedef enum { ENCODED, NOT_WRITTEN, BAD_RECORD } Outcome;

/* Appends whole packets. `records` need not be aligned. */
Outcome ls_encode(Encoding *encoding, Packets *packets, const void *records, size_t count);

#pragma GCC visibility pop

#endif
