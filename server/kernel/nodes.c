/* The entities that the kernel remembers, and the time that a span's children cover. */
#include <stdlib.h>
#include <string.h>

#include "ingest.h"

/* A spare node keeps a small array of intervals for its next use, but not a large one. */
enum { KEPT_INTERVALS = 256 };

void *resize(Ingest *k, void *memory, size_t count, size_t size) {
    void *resized = count > SIZE_MAX / size ? NULL : realloc(memory, count * size);
    if (!resized) longjmp(k->out_of_memory, 1);
    return resized;
}

void push_words(Ingest *k, Words *to, const u64 *words, size_t count) {
    if (!count) return;
    if (to->count + count > to->capacity) {
        to->words = resize(k, to->words, 2 * (to->count + count), sizeof(u64));
        to->capacity = 2 * (to->count + count);
    }
    memcpy(to->words + to->count, words, count * sizeof(u64));
    to->count += count;
}

static void chain(Ingest *k, Node *node) {
    Node **bucket = bucket_of(k, node->guid);
    node->chain = *bucket;
    *bucket = node;
}

static void grow_buckets(Ingest *k) {
    unsigned bits = k->buckets ? k->bucket_bits + 1 : 10;
    k->buckets = resize(k, k->buckets, (size_t)1 << bits, sizeof(Node *));
    k->bucket_bits = bits;
    memset(k->buckets, 0, sizeof(Node *) << bits);
    for (int pool = 0; pool < POOL_COUNT; pool++)
        for (Node *node = k->pools[pool].oldest; node; node = node->newer) chain(k, node);
}

static void join_pool(Ingest *k, Node *node, u64 number) {
    NodeList *pool = &k->pools[number];
    node->pool = number;
    node->older = pool->newest;
    node->newer = NULL;
    *(pool->newest ? &pool->newest->newer : &pool->oldest) = node;
    pool->newest = node;
    pool->count++;
}

static void leave_pool(Ingest *k, Node *node) {
    NodeList *pool = &k->pools[node->pool];
    *(node->older ? &node->older->newer : &pool->oldest) = node->newer;
    *(node->newer ? &node->newer->older : &pool->newest) = node->older;
    pool->count--;
}

Node *add_node(Ingest *k, u64 guid, u64 pool) {
    if (!k->buckets || 4 * k->node_count >= (size_t)1 << k->bucket_bits) grow_buckets(k);
    Node *node = k->spare;
    if (node) {
        k->spare = node->chain;
    } else {
        node = resize(k, NULL, 1, sizeof(Node));
        node->intervals = NULL;
        node->interval_capacity = 0;
    }
    node->guid = guid;
    node->network = node->layer = node->inference = node->parent = node->task = node->backend = NONE;
    node->type = node->flags = node->thread = node->start = node->end = node->described = 0;
    node->running = node->running_since = node->folded = node->floor = node->interval_count = 0;
    k->recent[guid % RECENT_SLOTS] = node;
    if (guid > k->highest_guid) k->highest_guid = guid;
    chain(k, node);
    join_pool(k, node, pool);
    k->node_count++;
    return node;
}

void move_node(Ingest *k, Node *node, u64 pool) {
    leave_pool(k, node);
    join_pool(k, node, pool);
}

/* The node's words stay readable until the next add_node. */
void remove_node(Ingest *k, Node *node) {
    Node **link = bucket_of(k, node->guid);
    while (*link != node) link = &(*link)->chain;
    *link = node->chain;
    k->recent[node->guid % RECENT_SLOTS] = NULL;
    leave_pool(k, node);
    k->node_count--;
    if (node->interval_capacity > KEPT_INTERVALS) {
        free(node->intervals);
        node->intervals = NULL;
        node->interval_capacity = 0;
    }
    node->chain = k->spare;
    k->spare = node;
}

void push_interval(Ingest *k, Node *node, u64 start, u64 end) {
    if (node->interval_count == node->interval_capacity) {
        size_t capacity = node->interval_capacity ? 2 * node->interval_capacity : 4;
        node->intervals = resize(k, node->intervals, capacity, sizeof(Interval));
        node->interval_capacity = capacity;
    }
    node->intervals[node->interval_count++] = (Interval){start, end};
}

static int by_start(const void *left, const void *right) {
    u64 a = ((const Interval *)left)->start, b = ((const Interval *)right)->start;
    return (a > b) - (a < b);
}

static void merge(Ingest *k, Node *node, u64 now) {
    if (node->running && node->running_since < now) push_interval(k, node, node->running_since, now);
    Interval *all = node->intervals;
    size_t count = node->interval_count, sorted = 1, last = 0;
    if (count < 2) return;
    while (sorted < count && all[sorted - 1].start <= all[sorted].start) sorted++;
    if (sorted < count) qsort(all, count, sizeof(Interval), by_start);
    for (size_t i = 1; i < count; i++) {
        if (all[i].start > all[last].end) all[++last] = all[i];
        else if (all[i].end > all[last].end) all[last].end = all[i].end;
    }
    node->interval_count = last + 1;
}

static void fold(Node *node, size_t count, u64 limit) {
    for (size_t i = 0; i < count; i++) {
        u64 start = node->intervals[i].start, end = node->intervals[i].end;
        if (start < node->start) start = node->start;
        if (start < node->floor) start = node->floor;
        if (end > limit) end = limit;
        if (start < end) {
            node->folded += end - start;
            node->floor = end;
        }
    }
}

void add_child(Ingest *k, Node *parent, u64 start, u64 end) {
    push_interval(k, parent, start, end);
    if (parent->interval_count < k->max_intervals) return;
    merge(k, parent, end);
    size_t kept = k->max_intervals / 2;
    if (parent->interval_count <= kept) return;
    size_t excess = parent->interval_count - kept;
    fold(parent, excess, NONE);
    memmove(parent->intervals, parent->intervals + excess, kept * sizeof(Interval));
    parent->interval_count = kept;
}

u64 children_time(Ingest *k, Node *span) {
    merge(k, span, span->end);
    fold(span, span->interval_count, span->end);
    return span->folded < span->end - span->start ? span->folded : span->end - span->start;
}

void free_ingest(Ingest *k) {
    for (int pool = 0; pool < POOL_COUNT; pool++)
        while (k->pools[pool].oldest) remove_node(k, k->pools[pool].oldest);
    while (k->spare) {
        Node *node = k->spare;
        k->spare = node->chain;
        free(node->intervals);
        free(node);
    }
    free(k->buckets);
    free(k->facts.words);
    for (Rows *rows = k->rows; rows < k->rows + ROWS_COUNT; rows++) {
        for (int i = 0; i < BYTE_COUNT; i++) free(rows->bytes[i]);
        for (int i = 0; i < WORD_COUNT; i++) free(rows->words[i]);
    }
}
