/* Reads the compact packet of layerscope_protocol/compact.py. It is part of pairing.c, so that its steps are inlined.
 *
 * Each step does what its timeline messages would, in a stream that has declared the well-known labels.
 */
#define SPANS_WORD0 0xF0110000u
enum { KIND = 3, END_KIND = 3, OWN_GUID = 4, OWN_THREAD = 8, OWN_HEAD = 16, FAILED = 16, OWN_TASK = 32, ON_DEVICE = 64 };
enum { COUNTS_SIZE = 8, GUID_STRIDE = 11, MOST_NESTED = 64 };

typedef struct { const uint8_t *at, *end; bool failed; } Bytes;

static inline u64 varint(Bytes *bytes) {
    u64 value = 0;
    for (unsigned shift = 0; shift < 70 && bytes->at < bytes->end; shift += 7) {
        value |= (u64)(*bytes->at & 0x7F) << shift;
        if (*bytes->at++ < 0x80) return value;
    }
    bytes->failed = true;
    return 0;
}

static inline u64 change(Bytes *bytes) {
    u64 value = varint(bytes);
    return value >> 1 ^ -(value & 1);
}

static inline void evict_both(Ingest *k) {
    evict(k, POOL_OPEN, k->max_open);
    evict(k, POOL_SPENT, k->max_spent);
}

/* The GUID of one of a span's links or events. */
static inline u64 own(u64 guid, u64 number) { return (guid < (u64)-GUID_STRIDE ? guid : 0) + number; }

static inline void link_to(Ingest *k, u64 guid, u64 number, u64 head, u64 role) {
    Node *node = find_node(k, guid);
    if (node) retain(k, own(guid, number), head, node, role);
    evict_both(k);
}

static inline void mark_now(Ingest *k, u64 guid, u64 number, u64 time, u64 thread, u64 role) {
    hold_event(k, time, thread, own(guid, number));
    evict_both(k);
    mark(k, guid, own(guid, number), role);
}

/* Most spans are a familiar layer's, and end before anything else happens. Those need no node of their own.
 * This gives false, and does nothing, unless the longer way would come to just the same. */
static inline bool add_leaf(Ingest *k, Node *span, u64 subject) {
    bool is_usual = span->guid > k->highest_guid && !k->event.held && k->pools[POOL_OPEN].count < k->max_open &&
                    span->start <= span->end && span->end <= INT64_MAX;
    Node *parent = is_usual ? find_span(k, span->parent) : NULL;
    Node *workload = parent ? find_typed(k, subject, ROLE_WORKLOAD) : NULL;
    if (!workload || workload->pool != POOL_PINNED || !(workload->flags & FLAG_RAN) || parent->pool != POOL_OPEN)
        return false;
    span->type = ROLE_WORKLOAD_EXECUTION;
    span->network = parent->network;
    span->inference = parent->inference;
    span->layer = workload->layer == NONE ? subject : workload->layer;
    span->flags = parent->flags & (FLAG_LOADING | FLAG_PRESUMED);
    if (workload->layer == NONE) span->flags |= workload->flags & FLAG_NAMED;
    if (parent != k->pools[POOL_OPEN].newest) move_node(k, parent, POOL_OPEN);
    if (!parent->running) parent->running_since = span->start;
    add_row(k, span, 0);
    add_child(k, parent, span->start, span->end);
    return true;
}

/* Gives false if it could not be read to its end. */
static bool compact_spans(Ingest *k, const uint8_t *body, size_t size) {
    static const u64 types[] = {ROLE_WORKLOAD_EXECUTION, ROLE_INFERENCE, ROLE_NETWORK_LOAD};
    if (size < COUNTS_SIZE) return false;
    size_t steps_size = body[4] | (size_t)body[5] << 8 | (size_t)body[6] << 16 | (size_t)body[7] << 24;
    if (steps_size > size - COUNTS_SIZE) return false;
    Bytes steps = {body + COUNTS_SIZE, body + COUNTS_SIZE + steps_size, false}, times = {steps.end, body + size, false};
    u64 open[MOST_NESTED], latest = 0, thread = 0, subject = 0, time = 0, task = 0;
    for (unsigned depth = 0; steps.at < steps.end;) {
        unsigned step = *steps.at++, kind = step & KIND;
        if (step >= (kind == END_KIND ? OWN_TASK : 2 * ON_DEVICE)) return false;
        u64 innermost = depth ? open[depth - 1] : 0;
        u64 guid = step & OWN_GUID ? latest + change(&steps) : kind == END_KIND ? innermost : latest + GUID_STRIDE;
        if (step & OWN_THREAD) thread = (uint32_t)varint(&steps);
        time += change(&times);
        if (kind == END_KIND) {
            u64 failure = step & FAILED ? varint(&steps) : 0;
            if (steps.failed || times.failed) return false;
            depth -= depth && guid == innermost;
            if (failure) tag(k, guid, failure, ROLE_FAILED);
            mark_now(k, guid, 9, time, thread, ROLE_END_OF_LIFE);
            continue;
        }
        u64 head = innermost;
        if (step & OWN_HEAD && (head = change(&steps))) head += guid;
        if (step & OWN_TASK) task = varint(&steps);
        subject += change(&steps);
        if (steps.failed || times.failed) return false;
        latest = guid;
        bool ends_next = depth < MOST_NESTED && steps.at < steps.end && *steps.at == END_KIND;
        if (ends_next && types[kind] == ROLE_WORKLOAD_EXECUTION && head && !(step & ON_DEVICE)) {
            Bytes later = times;
            Node leaf;
            leaf.guid = guid, leaf.parent = head, leaf.task = task ? task : NONE, leaf.thread = thread;
            leaf.start = time, leaf.end = time + change(&later);
            if (!later.failed && add_leaf(k, &leaf, subject)) {
                steps.at++, times = later, time = leaf.end;
                continue;
            }
        }
        if (depth < MOST_NESTED) open[depth++] = guid;
        set_type(k, obtain(k, guid), types[kind]);
        evict_both(k);
        if (head) link_to(k, guid, 2, head, ROLE_CHILD);
        link_to(k, guid, 3, subject, ROLE_EXECUTION_OF);
        if (task) tag(k, guid, task, ROLE_TASK);
        if (step & ON_DEVICE) tag(k, guid, 0, ROLE_DEVICE_TIME);
        mark_now(k, guid, 6, time, thread, ROLE_START_OF_LIFE);
    }
    return true;
}
