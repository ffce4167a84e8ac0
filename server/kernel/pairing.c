/* Reads messages, and pairs them into spans. */
#include <string.h>

#include "ingest.h"

/* Each message's layout: where its fields start, and its size. Its id takes the first word. */
enum { MESSAGE_ID_SIZE = 4 };
enum { LABEL_GUID = 4, LABEL_LENGTH = 12, LABEL_SIZE = 16 }; /* the text follows */
enum { ENTITY_SIZE = 12 };
enum { EVENT_CLASS_GUID = 4, EVENT_CLASS_NAME = 12, EVENT_CLASS_SIZE = 20 };
enum {
    RELATIONSHIP_KIND = 4, RELATIONSHIP_GUID = 8, RELATIONSHIP_HEAD = 16, RELATIONSHIP_TAIL = 24,
    RELATIONSHIP_ATTRIBUTE = 32, RELATIONSHIP_SIZE = 40
};
enum { EVENT_TIME = 4, EVENT_THREAD = 12, EVENT_SIZE = 20 }; /* the size is without the thread's id; the GUID is last */

typedef struct {
    const uint8_t *data;
    bool swap;
    size_t thread_id_size;
    struct { const uint8_t *text; size_t length; u64 guid; } last_label;
} Reader;

static inline uint32_t read32(const Reader *r, size_t at) {
    uint32_t value;
    memcpy(&value, r->data + at, sizeof value);
    return r->swap ? __builtin_bswap32(value) : value;
}

static inline u64 read64(const Reader *r, size_t at) {
    u64 value;
    memcpy(&value, r->data + at, sizeof value);
    return r->swap ? __builtin_bswap64(value) : value;
}

static inline bool is_span_type(u64 role) {
    return role == ROLE_INFERENCE || role == ROLE_WORKLOAD_EXECUTION || role == ROLE_NETWORK_LOAD;
}

static inline bool is_entity_type(u64 role) {
    return is_span_type(role) || role == ROLE_NETWORK || role == ROLE_LAYER || role == ROLE_WORKLOAD;
}

static inline bool is_definition_tag(u64 role) {
    return role == ROLE_NAME || role == ROLE_OPERATOR || role == ROLE_SHAPES || role == ROLE_NOTE ||
           role == ROLE_PROCESS_ID || role == ROLE_PATH || role == ROLE_FACTS;
}

static inline bool is_span_tag(u64 role) {
    return role == ROLE_TASK || role == ROLE_FAILED || role == ROLE_DEVICE_TIME;
}

static inline bool is_span(const Node *node) { return is_span_type(node->type); }

static void tell(Ingest *k, u64 fact, u64 first, u64 second, u64 third) {
    push_words(k, &k->facts, (u64[]){fact, first, second, third}, 4);
}

static inline size_t role_slot(const Ingest *k, u64 guid) {
    size_t slot = hash_of(k, guid) >> 56;
    while (k->roles[slot].role && k->roles[slot].guid != guid) slot = (slot + 1) % ROLE_SLOTS;
    return slot;
}

static inline u64 role_of(const Ingest *k, u64 guid) { return k->roles[role_slot(k, guid)].role; }

void give_role(Ingest *k, u64 guid, u64 role) {
    size_t slot = role_slot(k, guid);
    if (!role) return;
    if (!k->roles[slot].role) {
        if (k->role_count == MAX_ROLES) return;
        k->role_order[k->role_count++] = (uint8_t)slot;
    }
    k->roles[slot].guid = guid;
    k->roles[slot].role = role;
}

static inline Node *obtain(Ingest *k, u64 guid) {
    Node *node = find_node(k, guid);
    return node ? node : add_node(k, guid, POOL_OPEN);
}

static inline Node *find_typed(Ingest *k, u64 guid, u64 type) {
    Node *node = find_node(k, guid);
    return node && node->type == type ? node : NULL;
}

static inline Node *find_span(Ingest *k, u64 guid) {
    Node *node = find_node(k, guid);
    return node && is_span(node) ? node : NULL;
}

static void label(Ingest *k, Reader *r, u64 guid, size_t text_at, size_t length) {
    const uint8_t *text = r->data + text_at;
    if (r->last_label.text && r->last_label.guid == guid && r->last_label.length == length &&
        !memcmp(r->last_label.text, text, length))
        return;
    r->last_label.text = text;
    r->last_label.length = length;
    r->last_label.guid = guid;
    for (u64 role = 1; role < ROLE_COUNT; role++)
        if (k->texts[role].length == length && !memcmp(k->texts[role].bytes, text, length)) give_role(k, guid, role);
    tell(k, FACT_LABEL, guid, text_at, length);
}

static inline void hold_event(Ingest *k, u64 time, u64 thread, u64 guid) {
    if (k->event.held) {
        Node *node = obtain(k, k->event.guid);
        if (!node->type) {
            node->type = EVENT_TYPE;
            node->start = k->event.time;
            node->thread = k->event.thread;
        }
    }
    k->event.held = 1;
    k->event.guid = guid;
    k->event.time = time;
    k->event.thread = thread;
}

static inline void set_type(Ingest *k, Node *node, u64 type) {
    if (node->type) return;
    node->type = type;
    if (type == ROLE_NETWORK || type == ROLE_LAYER) {
        move_node(k, node, POOL_PINNED);
        tell(k, FACT_ENTITY, node->guid, type, 0);
        if (type == ROLE_LAYER && node->backend != NONE) tell(k, FACT_TAG, node->guid, node->backend, ROLE_BACKEND_ID);
    } else if (is_span(node)) {
        node->flags = type == ROLE_NETWORK_LOAD ? FLAG_LOADING : 0;
        node->inference = type == ROLE_INFERENCE ? node->guid : NONE;
        if (node != k->pools[POOL_OPEN].newest) move_node(k, node, POOL_OPEN);
    }
}

static void set_backend(Ingest *k, Node *layer, u64 backend) {
    if (layer && backend != NONE && backend != layer->backend) {
        layer->backend = backend;
        tell(k, FACT_TAG, layer->guid, backend, ROLE_BACKEND_ID);
    }
}

static inline void tag(Ingest *k, u64 guid, u64 text, u64 role) {
    Node *node;
    if (role == ROLE_TYPE) {
        u64 type = role_of(k, text);
        if (is_entity_type(type)) set_type(k, obtain(k, guid), type);
    } else if (role == ROLE_BACKEND_ID) {
        node = obtain(k, guid);
        if (node->type == ROLE_LAYER) {
            set_backend(k, node, text);
        } else {
            node->backend = text;
            if (node->type == ROLE_WORKLOAD) set_backend(k, find_typed(k, node->layer, ROLE_LAYER), text);
        }
    } else if (is_definition_tag(role)) {
        node = obtain(k, guid);
        if (is_span(node)) return;
        tell(k, FACT_TAG, guid, text, role);
        if (role == ROLE_NAME) {
            node->flags |= FLAG_NAMED;
            move_node(k, node, POOL_PINNED);
        }
    } else if (is_span_tag(role) && (node = find_span(k, guid))) {
        if (role == ROLE_TASK) node->task = text;
        else node->flags |= role == ROLE_FAILED ? FLAG_FAILED : FLAG_DEVICE;
    }
}

static inline void nest(Ingest *k, Node *span, u64 head) {
    if (span->parent != NONE || head == span->guid) return;
    span->parent = head;
    Node *parent = find_span(k, head);
    if (parent) move_node(k, parent, POOL_OPEN);
    if (span->type != ROLE_WORKLOAD_EXECUTION) return;
    if (parent) {
        span->inference = parent->inference;
        span->network = parent->network;
        span->flags |= parent->flags & (FLAG_LOADING | FLAG_PRESUMED);
    } else {
        span->inference = head;
        span->flags |= FLAG_PRESUMED;
    }
}

static inline void run(Ingest *k, Node *span, Node *workload) {
    set_type(k, workload, ROLE_WORKLOAD);
    span->layer = workload->guid;
    if (workload->type != ROLE_WORKLOAD) return;
    if (workload->layer != NONE) {
        span->layer = workload->layer;
    } else if (workload->flags & FLAG_NAMED) {
        span->flags |= FLAG_NAMED;
        if (!(workload->flags & FLAG_RAN)) tell(k, FACT_ENTITY, workload->guid, ROLE_WORKLOAD, 0);
    }
    if (workload->pool != POOL_PINNED) move_node(k, workload, workload->flags & FLAG_RAN ? POOL_PINNED : POOL_SPENT);
    workload->flags |= FLAG_RAN;
}

static void claim(Ingest *k, Node *workload, u64 head) {
    if (workload->layer != NONE) return;
    Node *layer = find_typed(k, head, ROLE_LAYER);
    if (layer) {
        u64 flag = workload->guid < layer->described ? FLAG_CLAIMED_OLD : FLAG_CLAIMED;
        if (!(layer->flags & flag)) move_node(k, workload, POOL_PINNED);
        else if (flag == FLAG_CLAIMED_OLD) return;
        layer->flags |= flag;
    }
    workload->layer = head;
    set_backend(k, layer, workload->backend);
    if (workload->flags & FLAG_RAN) tell(k, FACT_ADOPTION, workload->guid, head, 0);
}

static inline void retain(Ingest *k, u64 link, u64 head, Node *node, u64 role) {
    if (node->type == ROLE_WORKLOAD_EXECUTION) {
        if (role != ROLE_CHILD && role != ROLE_EXECUTION_OF) {
            bool is_workload = find_typed(k, head, ROLE_WORKLOAD) || node->parent != NONE;
            role = is_workload && !find_span(k, head) ? ROLE_EXECUTION_OF : ROLE_CHILD;
        }
        if (role == ROLE_CHILD) nest(k, node, head);
        else run(k, node, obtain(k, head));
    } else if (is_span(node)) {
        if (role == ROLE_CHILD) nest(k, node, head);
        else node->network = head;
    } else if (node->type == ROLE_WORKLOAD) {
        claim(k, node, head);
    } else if (node->type == ROLE_LAYER) {
        Node *network = find_typed(k, head, ROLE_NETWORK);
        if (network && !(network->flags & FLAG_STARTED) && !node->described) node->described = link;
        tell(k, FACT_LINK, head, node->guid, role);
    }
}

void count_node(Tally *tally, const Node *node) {
    if (node->type == ROLE_INFERENCE) tally->inferences++;
    else if (is_span(node)) tally->executions++;
    else if (node->type == EVENT_TYPE) tally->events++;
}

static inline Node *release(Ingest *k, Node *node) {
    remove_node(k, node);
    Node *parent = node->flags & FLAG_COUNTED ? find_span(k, node->parent) : NULL;
    if (parent && parent->running) parent->running--;
    return parent;
}

static void abandon(Ingest *k, Node *node) {
    count_node(&k->lost, node);
    release(k, node);
}

static inline void start(Ingest *k, Node *span, u64 time, u64 thread) {
    span->start = time;
    span->thread = thread;
    span->flags |= FLAG_STARTED;
    Node *parent = find_span(k, span->parent);
    if (!parent) return;
    bool leaves_host = span->flags & FLAG_DEVICE && !(parent->flags & FLAG_DEVICE);
    if (leaves_host && parent->type == ROLE_WORKLOAD_EXECUTION) return;
    span->flags |= FLAG_COUNTED;
    if (!parent->running++) parent->running_since = time;
}

static void grow_rows(Ingest *k, Rows *rows) {
    size_t capacity = rows->capacity ? 2 * rows->capacity : 1024;
    for (int i = 0; i < BYTE_COUNT; i++) rows->bytes[i] = resize(k, rows->bytes[i], capacity, 1);
    for (int i = 0; i < WORD_COUNT; i++) rows->words[i] = resize(k, rows->words[i], capacity, sizeof(u64));
    rows->capacity = capacity;
}

static inline uint8_t kind_of(const Node *span) {
    if (span->type == ROLE_INFERENCE) return KIND_INFERENCE;
    if (span->flags & FLAG_NAMED) return KIND_NAMED;
    return span->flags & FLAG_LOADING ? KIND_LOAD : KIND_EXECUTION;
}

static inline void add_row(Ingest *k, const Node *span, u64 children_ns) {
    uint8_t kind = kind_of(span);
    uint8_t bytes[BYTE_COUNT] = {
        [BYTE_KIND] = kind,
        [BYTE_FAILED] = !!(span->flags & FLAG_FAILED),
        [BYTE_DEVICE_TIME] = !!(span->flags & FLAG_DEVICE),
    };
    u64 words[WORD_COUNT] = {
        [WORD_ID] = span->guid,
        [WORD_NETWORK] = span->network,
        [WORD_LAYER] = span->layer,
        [WORD_INFERENCE] = kind == KIND_NAMED && span->flags & FLAG_PRESUMED ? NONE : span->inference,
        [WORD_PARENT] = span->parent,
        [WORD_THREAD] = span->thread,
        [WORD_TASK] = span->task,
        [WORD_START_NS] = span->start,
        [WORD_DURATION_NS] = span->end - span->start,
        [WORD_CHILDREN_NS] = children_ns,
    };
    Rows *rows = &k->rows[kind == KIND_INFERENCE ? INFERENCE_ROWS : OTHER_ROWS];
    if (rows->count == rows->capacity) grow_rows(k, rows);
    size_t row = rows->count++;
    for (int i = 0; i < BYTE_COUNT; i++) rows->bytes[i][row] = bytes[i];
    for (int i = 0; i < WORD_COUNT; i++) rows->words[i][row] = words[i];
}

static inline void finish(Ingest *k, Node *span) {
    if (span->end < span->start) {
        abandon(k, span);
        return;
    }
    add_row(k, span, children_time(k, span));
    Node *parent = release(k, span);
    if (parent) add_child(k, parent, span->start, span->end);
}

static inline void mark(Ingest *k, u64 guid, u64 event, u64 role) {
    u64 time = k->event.time, thread = k->event.thread;
    Node *node;
    if (k->event.held && k->event.guid == event) {
        k->event.held = 0;
    } else if ((node = find_typed(k, event, EVENT_TYPE))) {
        time = node->start;
        thread = node->thread;
        remove_node(k, node);
    } else {
        k->lost.events++;
        return;
    }
    node = find_node(k, guid);
    if (!node || !node->type || time > INT64_MAX) {
        k->lost.events++;
    } else if (role != ROLE_START_OF_LIFE && role != ROLE_END_OF_LIFE) {
        return;
    } else if (node->type == ROLE_NETWORK) {
        if (role == ROLE_START_OF_LIFE) node->flags |= FLAG_STARTED;
        tell(k, FACT_MARK, guid, time, role);
    } else if (is_span(node)) {
        if (role == ROLE_END_OF_LIFE) {
            node->end = time;
            node->flags |= FLAG_ENDED;
        } else if (!(node->flags & FLAG_STARTED)) {
            start(k, node, time, thread);
        }
        if (node->flags & FLAG_STARTED && node->flags & FLAG_ENDED) finish(k, node);
    }
}

static inline void evict(Ingest *k, int pool, size_t bound) {
    while (k->pools[pool].count > bound) abandon(k, k->pools[pool].oldest);
}

/* Gives the position of the first message that cannot be read, or `end`. */
static size_t messages(Ingest *k, Reader *r, size_t at, size_t end) {
    while (end - at >= MESSAGE_ID_SIZE) {
        uint32_t id = read32(r, at);
        size_t left = end - at;
        if (id == MESSAGE_RELATIONSHIP) {
            if (left < RELATIONSHIP_SIZE) break;
            uint32_t kind = read32(r, at + RELATIONSHIP_KIND);
            if (kind > LINK_LABEL) break;
            u64 head = read64(r, at + RELATIONSHIP_HEAD), tail = read64(r, at + RELATIONSHIP_TAIL);
            u64 role = role_of(k, read64(r, at + RELATIONSHIP_ATTRIBUTE));
            Node *node;
            if (kind == LINK_LABEL) tag(k, head, tail, role);
            else if (kind == LINK_EXECUTION) mark(k, head, tail, role);
            else if (kind == LINK_RETENTION && (node = find_node(k, tail)))
                retain(k, read64(r, at + RELATIONSHIP_GUID), head, node, role);
            at += RELATIONSHIP_SIZE;
        } else if (id == MESSAGE_EVENT) {
            if (left < EVENT_SIZE + r->thread_id_size) break;
            u64 thread = r->thread_id_size == 4 ? read32(r, at + EVENT_THREAD) : read64(r, at + EVENT_THREAD);
            hold_event(k, read64(r, at + EVENT_TIME), thread, read64(r, at + EVENT_THREAD + r->thread_id_size));
            at += EVENT_SIZE + r->thread_id_size;
        } else if (id == MESSAGE_ENTITY) {
            if (left < ENTITY_SIZE) break;
            at += ENTITY_SIZE;
        } else if (id == MESSAGE_LABEL) {
            if (left < LABEL_SIZE) break;
            u64 length = read32(r, at + LABEL_LENGTH), padded = (length + 3) & ~(u64)3;
            if (left - LABEL_SIZE < padded) break;
            label(k, r, read64(r, at + LABEL_GUID), at + LABEL_SIZE, length ? length - 1 : 0);
            at += LABEL_SIZE + padded;
        } else if (id == MESSAGE_EVENT_CLASS) {
            if (left < EVENT_CLASS_SIZE) break;
            give_role(k, read64(r, at + EVENT_CLASS_GUID), role_of(k, read64(r, at + EVENT_CLASS_NAME)));
            at += EVENT_CLASS_SIZE;
        } else {
            break;
        }
        evict(k, POOL_OPEN, k->max_open);
        evict(k, POOL_SPENT, k->max_spent);
    }
    return at;
}

#include "compact.h"

size_t scan(Ingest *k, const uint8_t *data, size_t at, size_t size, bool big_endian, size_t thread_id_size) {
    Reader r = {.data = data, .swap = big_endian != HOST_IS_BIG_ENDIAN, .thread_id_size = thread_id_size};
    k->facts.count = 0;
    while (size - at >= HEADER_SIZE) {
        size_t length = read32(&r, at + 4), body = at + HEADER_SIZE, end = body + length;
        uint32_t word0 = read32(&r, at);
        if (length > MAX_BODY || length > size - body) break;
        if (word0 == TIMELINE_WORD0) {
            size_t stop = messages(k, &r, body, end);
            if (stop < end) tell(k, FACT_UNREADABLE, stop, end, 0);
        } else if (word0 != SPANS_WORD0) {
            break;
        } else if (!compact_spans(k, data + body, length)) {
            tell(k, FACT_UNREADABLE, body, end, 1);
        }
        at = end;
    }
    return at;
}
