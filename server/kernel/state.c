/* The kernel's part of a checkpoint: little-endian 64-bit words, the same as the twin's.
 *
 * A StateHeader comes first, then each GUID that has a role with that role, then each node with its intervals.
 */
#include <string.h>

#include "ingest.h"

static u64 little_endian(u64 word) { return HOST_IS_BIG_ENDIAN ? __builtin_bswap64(word) : word; }

void save_state(Ingest *k, Words *to) {
    u64 header[STATE_COUNT] = {
        [STATE_EVICTED_INFERENCES] = k->lost.inferences,
        [STATE_EVICTED_EXECUTIONS] = k->lost.executions,
        [STATE_STRAY_EVENTS] = k->lost.events,
        [STATE_EVENT_HELD] = k->event.held,
        [STATE_EVENT_GUID] = k->event.held ? k->event.guid : 0,
        [STATE_EVENT_TIME] = k->event.held ? k->event.time : 0,
        [STATE_EVENT_THREAD] = k->event.held ? k->event.thread : 0,
        [STATE_ROLES] = k->role_count,
    };
    push_words(k, to, header, STATE_COUNT);
    for (size_t i = 0; i < k->role_count; i++) {
        size_t slot = k->role_order[i];
        push_words(k, to, (u64[]){k->roles[slot].guid, k->roles[slot].role}, 2);
    }
    for (int pool = 0; pool < POOL_COUNT; pool++) {
        for (const Node *node = k->pools[pool].oldest; node; node = node->newer) {
            push_words(k, to, (const u64 *)node, NODE_WORDS);
            push_words(k, to, (const u64 *)node->intervals, 2 * node->interval_count);
        }
    }
    for (size_t i = 0; i < to->count; i++) to->words[i] = little_endian(to->words[i]);
}

typedef struct { const uint8_t *data; size_t left; } Source;

static bool read_words(Source *from, u64 *words, size_t count) {
    if (from->left / sizeof(u64) < count) return false;
    memcpy(words, from->data, count * sizeof(u64));
    for (size_t i = 0; i < count; i++) words[i] = little_endian(words[i]);
    from->data += count * sizeof(u64);
    from->left -= count * sizeof(u64);
    return true;
}

static bool restore_node(Ingest *k, Source *from) {
    u64 words[NODE_WORDS];
    Node saved;
    if (!read_words(from, words, NODE_WORDS)) return false;
    memcpy(&saved, words, sizeof words);
    if (saved.pool >= POOL_COUNT || find_node(k, saved.guid)) return false;
    Node *node = add_node(k, saved.guid, saved.pool);
    memcpy(node, words, offsetof(Node, interval_count)); /* push_interval counts them */
    for (u64 i = 0; i < saved.interval_count; i++) {
        u64 start, end;
        if (!read_words(from, &start, 1) || !read_words(from, &end, 1)) return false;
        push_interval(k, node, start, end);
    }
    return true;
}

bool restore_state(Ingest *k, const uint8_t *data, size_t size) {
    Source from = {data, size};
    u64 header[STATE_COUNT];
    if (!read_words(&from, header, STATE_COUNT)) return false;
    k->lost.inferences = header[STATE_EVICTED_INFERENCES];
    k->lost.executions = header[STATE_EVICTED_EXECUTIONS];
    k->lost.events = header[STATE_STRAY_EVENTS];
    k->event.held = header[STATE_EVENT_HELD];
    k->event.guid = header[STATE_EVENT_GUID];
    k->event.time = header[STATE_EVENT_TIME];
    k->event.thread = header[STATE_EVENT_THREAD];
    for (u64 i = 0; i < header[STATE_ROLES]; i++) {
        u64 guid, role;
        if (!read_words(&from, &guid, 1) || !read_words(&from, &role, 1)) return false;
        give_role(k, guid, role);
    }
    while (from.left)
        if (!restore_node(k, &from)) return false;
    return true;
}
