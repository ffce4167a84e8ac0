/* The span kernel's types. Its rules are stated in its twin: _spans/twin.py, and the protocol's span_encoder.py.
 *
 * The GIL is the only lock. Any call into Python may let another thread run, or re-enter from a finalizer.
 */
#ifndef LAYERSCOPE_SPAN_KERNEL_H
#define LAYERSCOPE_SPAN_KERNEL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* A failed build leaves the twin to serve. */
#if defined(Py_GIL_DISABLED) || !PY_LITTLE_ENDIAN || !defined(PY_HAVE_THREAD_NATIVE_ID)
#error "the span kernel needs the GIL, native thread ids and a little-endian machine"
#endif

#pragma GCC visibility push(hidden)

/* As in the protocol's span_records.py. */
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

/* As in the protocol's attributes.py. A character may take six bytes, as a lone surrogate does. */
enum { MAX_KEY = 64, MAX_VALUE = 256, MAX_TEXT = 6 * (MAX_KEY + MAX_VALUE) + 1 };

/* A thread's running totals. */
typedef struct {
    int64_t time, cpu, gc, page_faults, preemptions, waits, high_water;
} Reading;

/* Under malloc's threshold for mmap, so that a chunk costs no system call. */
enum { CHUNK_RECORDS = 1024 };

typedef struct Chunk {
    struct Chunk *next;
    Record records[CHUNK_RECORDS];
} Chunk;

typedef struct {
    PyObject_HEAD
    Chunk *first, *last, *spare;
    int taken, filled; /* Records gone from `first`, and put in `last`. */
    int spares;
    Py_ssize_t length, capacity;
    unsigned long long recorded, dropped, sampled_out, next_guid, job;
    uint64_t threshold, busy_lanes;
    uint32_t epoch;
    int lanes_used;
    char active, closed, measures_usage;
    PyObject *names, *find_name, *find_failure, *wait, *on_use, *on_job;
} Queue;

typedef struct {
    PyObject_HEAD
    Queue *queue;
    PyObject *boundary; /* A tuple of sites. */
    unsigned long long network, entity, subject;
    int kind, slot;
    uint32_t phase;
    char unloaded, on_parents_thread;
} Site;

enum { NEW, KEPT, DROPPED, SAMPLED_OUT, SKIPPED };

/* Spans refer only to older spans and to sites, so they stay out of the cycle collector. `Queue.close`
 * breaks the cycles that pass through the queue's callbacks. */
typedef struct Span {
    PyObject_HEAD
    Site *site;
    struct Span *given_parent, *outer, *inference;
    struct Span *again, *earlier; /* The stack of stand-ins, and a stand-in's link in it. */
    struct Span *inner;           /* Borrowed: it clears this when it ends or is freed. */
    int64_t start, end;           /* Negative where the clock is to give them. */
    int64_t ended_at;             /* Set only once it has ended. */
    PyObject *attributes;         /* A dict, to be sent when it starts. */
    uint64_t guid, root, head;
    uintptr_t task;
    uint32_t thread, epoch;
    int workloads;
    uint8_t fate, lane;
    bool device, invalid, open, visible, owns_lane, job, measured;
    int64_t started_at, sampled_at, peak; /* These and `usage` are set only if it is `measured`. */
    Reading usage;
} Span;

/* The value of the context variable: the span that a context entered last. */
typedef struct {
    PyObject_HEAD
    Span *latest;
    PyObject *context; /* Only compared. */
    uint64_t thread_state;
    uintptr_t task;
} Cell;

extern PyTypeObject QueueType, SiteType, SpanType, CellType;

/* The length of a free list. AddressSanitizer cannot see a use after free in an object that one keeps. */
#ifdef __SANITIZE_ADDRESS__
enum { MAX_FREE = 0 };
#else
enum { MAX_FREE = 64 };
#endif

/* From _spans/slow_paths.py. */
extern PyObject *current_task, *read_options, *decorate, *spell_attribute, *warn_of_lost_attribute;

static inline bool is_set(PyObject *callback) { return callback && callback != Py_None; }

/* The clock of time.monotonic_ns. */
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

static inline bool belongs_to(const Span *span, const Queue *queue)
{
    return span->fate != NEW && span->site->queue == queue && span->epoch == queue->epoch;
}

/* An inference with a part missing gets no end, and nor do those around it. */
static inline void spoil(Span *inference)
{
    for (; inference && inference->open; inference = inference->inference)
        inference->fate = DROPPED;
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

/* module.c */
PyObject *import_from(const char *module, const char *name);
PyObject *call_back(PyObject *callback, PyObject *const *arguments, size_t count);

/* queue.c */
bool queue_grow(Queue *queue);
int queue_has_room(Queue *queue, Py_ssize_t count, bool outermost);

/* The place for one more record, or NULL if there is no memory. */
static inline Record *queue_push(Queue *queue)
{
    if (queue->filled == CHUNK_RECORDS && !queue_grow(queue))
        return NULL;
    queue->length++;
    return &queue->last->records[queue->filled++];
}

/* span.c */
extern PyObject *attributes_keyword;
PyObject *span_new(Site *site, PyObject *const *values, PyObject *keywords);
Span *span_allocate(Site *site);

/* methods.c */
int add_span_methods(void);

/* recording.c */
PyObject *span_enter(Span *span);
PyObject *span_exit(Span *span, PyObject *exception_type);

/* attributes.c */
bool push_attribute(Span *span, char letter, char *text, Py_ssize_t size);
int add_attributes(Span *span);
PyObject *span_set(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

/* usage.c */
enum { MEMORY_SAMPLE_NS = 4000000 };
void usage_sample(Span *inference, int64_t time);
void usage_begin(Span *span, int64_t start);
void usage_end(Span *span, int64_t end);
PyObject *time_collection(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* context.c */
int context_init(void);
Cell *own_cell(PyThreadState *state);

/* encoder.c */
extern uint64_t unknown_failure; /* A label that is always declared. */
int encoder_init(void);
PyObject *encode(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop

#endif
