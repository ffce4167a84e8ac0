/* Entering and leaving a span: where it nests, whether it is kept, and its records. */
#include "kernel.h"

#define GOLDEN_STEP 0x9E3779B9u

static inline Span *nearest_visible(Span *span)
{
    while (span && !span->visible)
        span = span->outer;
    return span;
}

/* Sets the span's outer span and inference, and gives the head of its child link. */
static inline uint64_t nest(Span *span, Span *latest)
{
    const Queue *queue = span->site->queue;
    Span *parent = span->outer = (Span *)Py_XNewRef(nearest_visible(latest));
    if (span->given_parent)
        parent = belongs_to(span->given_parent, queue) ? span->given_parent : NULL;
    else
        while (parent && !belongs_to(parent, queue))
            parent = nearest_visible(parent->outer);
    if (!parent)
        return 0;
    Span *inference = parent->site->kind == EXECUTION ? parent->inference : parent;
    if (inference && (span->site->kind == EXECUTION || inference->open))
        span->inference = (Span *)Py_NewRef(inference);
    if (parent->open || !inference)
        return parent->head;
    bool ran_inside = parent->guid && !span->device && span->start >= 0 && span->start < parent->ended_at;
    return ran_inside ? parent->head : inference->head;
}

static inline int choose_fate(Site *site, const Span *inference)
{
    if (inference)
        return site->unloaded && inference->site->network != site->network ? SKIPPED : inference->fate;
    if (site->unloaded || !site->queue->active)
        return SKIPPED;
    if (site->kind != INFERENCE)
        return KEPT;
    uint32_t phase = site->phase;
    site->phase += GOLDEN_STEP;
    return phase < site->queue->threshold ? KEPT : SAMPLED_OUT;
}

/* How many input and output layers need a workload before the span starts. */
static inline int count_workloads(const Span *span)
{
    const Site *site = span->site;
    const Span *inference = span->inference;
    if (site->slot < 0)
        return site->kind == EXECUTION ? 0 : (int)PyTuple_GET_SIZE(site->boundary);
    return !(inference && inference->site->network == site->network && site->slot < inference->workloads);
}

static void refuse(Span *span)
{
    span->fate = DROPPED;
    span->site->queue->dropped++;
    if (!span->invalid)
        spoil(span->inference);
}

static void choose_lane(Span *span, Queue *queue)
{
    const Span *outer = span->outer;
    if (outer && outer->lane && outer->task == span->task && belongs_to(outer, queue)) {
        span->lane = outer->lane;
        return;
    }
    /* The last lane is shared, so its bit is never set. */
    span->lane = (uint8_t)(1 + __builtin_ctzll(~queue->busy_lanes));
    if ((span->owns_lane = span->lane != LANES))
        queue->busy_lanes |= UINT64_C(1) << (span->lane - 1);
    queue->lanes_used = Py_MAX(queue->lanes_used, span->lane);
}

static int report_job(const Site *site, PyObject *after)
{
    PyObject *arguments[] = {PyLong_FromUnsignedLongLong(site->entity), after};
    PyObject *result = arguments[0] ? call_back(site->queue->on_job, arguments, 2) : NULL;
    Py_XDECREF(arguments[0]);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Gives false if there is no memory. */
static inline bool push_start(Span *span, uint64_t head, int workloads)
{
    const Site *site = span->site;
    Queue *queue = site->queue;
    uint64_t guid = queue->next_guid, subject = site->subject;
    uint64_t root = span->inference ? span->inference->root : guid;
    Record *record;
    queue->next_guid += GUID_STRIDE * (1 + workloads);
    for (int number = 1; number <= workloads; number++) {
        const Site *layer = site->slot >= 0 ? site : (Site *)PyTuple_GET_ITEM(site->boundary, number - 1);
        if (!(record = push_record(&queue->records)))
            return false;
        *record = (Record){guid + number * GUID_STRIDE, root, layer->subject, layer->entity, 0, 0, WORKLOAD, 0, 0};
    }
    if (site->slot >= 0)
        subject = workloads ? guid + GUID_STRIDE : span->inference->guid + (1 + site->slot) * GUID_STRIDE;
    if (!(record = push_record(&queue->records)))
        return false;
    span->guid = span->head = guid;
    span->root = root;
    span->workloads = workloads;
    *record = (Record){guid, root, head, subject, 0, span->thread, (uint8_t)site->kind, span->lane, span->device};
    record->time = span->start < 0 ? span_time() : span->start;
    if (site->kind == INFERENCE && span->start < 0 && queue->measures_usage)
        record->time = usage_begin(span, (int64_t)record->time);
    return true;
}

static PyObject *enter_again(Span *span)
{
    Span *again = span_allocate(span->site);
    if (!again)
        return NULL;
    again->given_parent = (Span *)Py_XNewRef(span->given_parent);
    again->attributes = Py_XNewRef(span->attributes);
    again->start = span->start;
    again->end = span->end;
    again->device = span->device;
    again->invalid = span->invalid;
    PyObject *entered = span_enter(again);
    if (entered) {
        again->earlier = span->again;
        span->again = again;
    } else {
        Py_DECREF(again);
    }
    return entered;
}

/* Decides the span's fate, and queues its start. Gives -1 if the application was interrupted meanwhile. */
static inline int begin(Span *span, uint64_t head)
{
    Site *site = span->site;
    Queue *queue = site->queue;
    span->head = head;
    span->fate = (uint8_t)choose_fate(site, span->inference);
    if (span->fate != KEPT) {
        queue->recorded += span->fate == DROPPED;
        queue->dropped += span->fate == DROPPED;
        queue->sampled_out += span->fate == SAMPLED_OUT;
        return 0;
    }
    queue->recorded++;
    int workloads = count_workloads(span), room = !span->invalid;
    if (room && (!span->inference || length_of(queue) + workloads >= queue->capacity))
        room = queue_has_room(queue, 1 + workloads, !span->inference);
    if (room > 0 && is_set(queue->on_job)) {
        span->job = queue->job ? site->kind != LOAD && queue->job == site->entity : site->kind == INFERENCE;
        if (span->job && report_job(site, Py_False) < 0)
            room = -1;
    }
    if (room > 0 && span->task)
        choose_lane(span, queue);
    if (room <= 0 || !push_start(span, head, workloads))
        refuse(span);
    return room;
}

static inline void unnest(Span *span)
{
    span->open = span->visible = false;
    for (Span *inner = span->inner; inner && inner->visible; inner = inner->inner)
        inner->visible = false;
    Span *outer = span->outer;
    if (outer && outer->inner == span)
        outer->inner = NULL;
    if (outer && !outer->visible)
        Py_SETREF(span->outer, (Span *)Py_XNewRef(nearest_visible(outer)));
}

PyObject *span_enter(Span *span)
{
    if (!span->site || span->site->queue->closed)
        return Py_NewRef(span);
    Queue *queue = span->site->queue;
    if (is_set(queue->on_use)) {
        PyObject *result = call_back(queue->on_use, NULL, 0);
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    PyThreadState *state = PyThreadState_Get();
    Cell *cell = own_cell(state);
    if (!cell)
        return NULL;
    /* Only now: the calls above may have let another thread enter this object. */
    if (span->fate != NEW) {
        Py_DECREF(cell);
        return enter_again(span);
    }
    span->epoch = queue->epoch;
    bool elsewhere = span->given_parent && span->site->on_parents_thread && span->given_parent->guid;
    span->thread = elsewhere ? span->given_parent->thread : (uint32_t)state->native_thread_id;
    span->task = cell->task;
    uint64_t head = nest(span, cell->latest);
    /* A callback may record spans of its own, and so replace the cell. */
    if (is_set(queue->wait) || is_set(queue->on_job))
        Py_CLEAR(cell);
    if (begin(span, head) < 0 || (!cell && !(cell = own_cell(state)))) {
        Py_XDECREF(cell);
        return NULL;
    }
    span->open = span->visible = true;
    if (span->outer && span->outer->task == span->task && span->outer->thread == span->thread)
        span->outer->inner = span;
    Py_XSETREF(cell->latest, (Span *)Py_NewRef(span));
    Py_DECREF(cell);
    if (span->attributes && add_attributes(span) < 0) {
        unnest(span);
        return NULL;
    }
    return Py_NewRef(span);
}

/* Gives -1 if the application was interrupted, after the end is queued all the same. */
static inline int push_end(Span *span, int64_t end, PyObject *exception_type)
{
    Queue *queue = span->site->queue;
    uint64_t failure = 0;
    int status = 0;
    if (exception_type != Py_None && exception_type != PyExc_GeneratorExit && is_set(queue->find_failure)) {
        PyObject *label = call_back(queue->find_failure, &exception_type, 1);
        status = label ? 0 : -1;
        failure = label && PyLong_Check(label) ? PyLong_AsUnsignedLongLongMask(label) : ls_known.failed;
        Py_XDECREF(label);
    }
    if (span->measured)
        usage_end(span, end);
    else if (span->inference && span->inference->measured && end - span->inference->sampled_at >= MEMORY_SAMPLE_NS)
        usage_sample(span->inference, end);
    Record *record = push_record(&queue->records);
    if (record)
        *record = (Record){span->guid, span->root, 0, failure, end, span->thread, END, 0, 0};
    else
        queue->dropped++;
    return status;
}

PyObject *span_exit(Span *span, PyObject *exception_type)
{
    if (span->again) {
        Span *again = span->again;
        span->again = again->earlier;
        again->earlier = NULL;
        PyObject *result = span_exit(again, exception_type);
        Py_DECREF(again);
        return result;
    }
    if (!span->open)
        Py_RETURN_NONE;
    int64_t end = span->guid ? span_time() : 0;
    if (span->start >= 0)
        end = span->end >= 0 ? span->end : Py_MAX(end, span->start);
    span->ended_at = end;
    unnest(span);
    const Site *site = span->site;
    Queue *queue = site->queue;
    if (!span->guid || queue->closed || span->epoch != queue->epoch)
        Py_RETURN_NONE;
    if (span->owns_lane)
        queue->busy_lanes &= ~(UINT64_C(1) << (span->lane - 1));
    if ((site->kind == EXECUTION && span->inference ? span->inference : span)->fate != KEPT)
        queue->dropped++;
    else if (push_end(span, end, exception_type) < 0)
        return NULL;
    if (span->job && is_set(queue->on_job) && report_job(site, Py_True) < 0)
        return NULL;
    Py_RETURN_NONE;
}
