/* The span kernel: Python's spans, over the core's queue and encoder. Its rules are stated in _spans/twin.py.
 *
 * The GIL is the only lock. Any call into Python may let another thread run, or re-enter from a finalizer.
 */
#ifndef LAYERSCOPE_SPAN_KERNEL_H
#define LAYERSCOPE_SPAN_KERNEL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../core/core.h"

/* A failed build leaves the twin to serve. */
#if defined(Py_GIL_DISABLED) || !defined(PY_HAVE_THREAD_NATIVE_ID)
#error "the span kernel needs the GIL and native thread ids"
#endif

#pragma GCC visibility push(hidden)

/* A thread's running totals. */
typedef struct {
    int64_t time, cpu, gc, page_faults, preemptions, waits, high_water;
} Reading;

typedef struct {
    PyObject_HEAD
    Records records;
    Py_ssize_t capacity;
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

static inline Py_ssize_t length_of(Queue *queue) { return (Py_ssize_t)records_held(&queue->records); }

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

/* clock.c */
typedef struct {
    bool has_ticks, is_steady;
    uint64_t ticks, trusted; /* At the latest true reading, and for how many more that one serves. */
    uint64_t rate;           /* Nanoseconds for 2**32 ticks. */
    int64_t time, latest;
} Clock;

extern Clock span_clock;
void clock_init(void);

#if defined(__x86_64__) && defined(__linux__)
#define HAS_TICKS
int64_t reset_clock(uint64_t before);

static inline int64_t span_time(void)
{
    if (!span_clock.has_ticks)
        return now();
    uint64_t ticks = __builtin_ia32_rdtsc(), passed = ticks - span_clock.ticks;
    int64_t time = passed < span_clock.trusted ? span_clock.time + (int64_t)(passed * span_clock.rate >> 32)
                                               : reset_clock(ticks);
    return span_clock.latest = time > span_clock.latest ? time : span_clock.latest;
}
#else
#define span_time now
#endif

/* module.c */
PyObject *call_back(PyObject *callback, PyObject *const *arguments, size_t count);

/* queue.c */
int queue_has_room(Queue *queue, Py_ssize_t count, bool outermost);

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
static inline bool push_attribute(Span *span, char letter, char *text, Py_ssize_t size)
{
    return ls_push_attribute(&span->site->queue->records, span->guid, span->root, letter, text, (size_t)size);
}

int add_attributes(Span *span);
PyObject *span_set(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

/* usage.c */
enum { MEMORY_SAMPLE_NS = 4000000 };
void usage_sample(Span *inference, int64_t time);
int64_t usage_begin(Span *span, int64_t start);
void usage_end(Span *span, int64_t end);
PyObject *time_collection(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* context.c */
int context_init(void);
Cell *own_cell(PyThreadState *state);

/* encode.c */
PyObject *encode(PyObject *module, PyObject *arguments);

#pragma GCC visibility pop

#endif
