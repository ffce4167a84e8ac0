/* The ingest kernel: scans timeline packets and pairs their messages into spans.
 *
 * It follows layerscope_server/timeline/twin.py step for step; the reasons for each rule are given there.
 * Only module.c knows of Python, so everything else runs without the GIL.
 */
#ifndef LAYERSCOPE_INGEST_H
#define LAYERSCOPE_INGEST_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "codes.h"

#pragma GCC visibility push(hidden)

typedef uint64_t u64;
#define NONE UINT64_MAX

enum { ROLE_SLOTS = 256, MAX_ROLE_TEXT = 32, RECENT_SLOTS = 1024 };

typedef struct { u64 start, end; } Interval;

typedef struct Node {
    /* These words are the node's part of a checkpoint, in this order. twin_nodes.py explains them. */
    u64 guid, pool, type, flags, network, layer, inference, parent, task, backend, thread, start, end;
    u64 described, running, running_since, folded, floor, interval_count;
    Interval *intervals;
    size_t interval_capacity;
    struct Node *chain, *older, *newer;
} Node;
enum { NODE_WORDS = offsetof(Node, interval_count) / sizeof(u64) + 1 };

typedef struct { Node *oldest, *newest; size_t count; } NodeList;
typedef struct { u64 *words; size_t count, capacity; } Words;
typedef struct { uint8_t *bytes[BYTE_COUNT]; u64 *words[WORD_COUNT]; size_t count, capacity; } Rows;
enum { INFERENCE_ROWS, OTHER_ROWS, ROWS_COUNT };
typedef struct { u64 inferences, executions, events; } Tally;

typedef struct {
    size_t max_open, max_spent, max_intervals;
    struct { uint8_t bytes[MAX_ROLE_TEXT]; size_t length; } texts[ROLE_COUNT];

    struct { u64 guid, role; } roles[ROLE_SLOTS];
    uint8_t role_order[MAX_ROLES];
    size_t role_count;

    /* GUIDs mostly rise by one, and are used soon after. These two spare most lookups the buckets. */
    Node *recent[RECENT_SLOTS];
    u64 highest_guid;
    Node **buckets, *spare;
    unsigned bucket_bits;
    size_t node_count;
    u64 seed; /* random, so that a peer cannot choose GUIDs that collide */
    NodeList pools[POOL_COUNT];

    struct { u64 held, guid, time, thread; } event;
    Tally lost;

    Words facts;
    Rows rows[ROWS_COUNT];

    jmp_buf out_of_memory; /* set by the caller of anything that allocates */
} Ingest;

/* nodes.c */
void *resize(Ingest *k, void *memory, size_t count, size_t size);
void push_words(Ingest *k, Words *to, const u64 *words, size_t count);
Node *add_node(Ingest *k, u64 guid, u64 pool);
void move_node(Ingest *k, Node *node, u64 pool);
void remove_node(Ingest *k, Node *node);
void push_interval(Ingest *k, Node *node, u64 start, u64 end);
void add_child(Ingest *k, Node *parent, u64 start, u64 end);
u64 children_time(Ingest *k, Node *span);
void free_ingest(Ingest *k);

/* pairing.c */
void give_role(Ingest *k, u64 guid, u64 role);
void count_node(Tally *tally, const Node *node);
size_t scan(Ingest *k, const uint8_t *data, size_t at, size_t size, bool big_endian, size_t thread_id_size);

/* state.c */
void save_state(Ingest *k, Words *to);
bool restore_state(Ingest *k, const uint8_t *data, size_t size);

/* Good in its upper bits. */
static inline u64 hash_of(const Ingest *k, u64 guid) {
    u64 hash = (guid ^ k->seed) * 0x9E3779B97F4A7C15u;
    return (hash ^ hash >> 32) * 0x9E3779B97F4A7C15u;
}

static inline Node **bucket_of(const Ingest *k, u64 guid) {
    /* Neighbouring GUIDs get neighbouring buckets, which are already in the cache. */
    return &k->buckets[hash_of(k, guid >> 7) >> (64 - k->bucket_bits) ^ (guid & 127)];
}

static inline Node *find_node(Ingest *k, u64 guid) {
    Node **recent = &k->recent[guid % RECENT_SLOTS], *node = *recent;
    if (guid > k->highest_guid || !k->buckets) return NULL;
    if (node && node->guid == guid) return node;
    for (node = *bucket_of(k, guid); node; node = node->chain)
        if (node->guid == guid) return *recent = node;
    return NULL;
}

#define HOST_IS_BIG_ENDIAN (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)

#pragma GCC visibility pop
#endif
