/* What runs on the application's threads: each writes records to a queue of its own.
 *
 * A span's root is that of the outermost inference around it, or else its own. Here it is not a GUID, as those are not
 * in order between threads. It is twice the time of the start, and odd for an inference. 0 and 1 mark dropped spans.
 */
#include "library.h"

#include <sys/syscall.h>

enum { IN_INFERENCE = 1, DROPPED = 1 };
/* A thread takes this many GUIDs and places in the queue at a time, so that threads seldom write to the same memory. */
enum { GUID_BLOCK = 1024 * GUID_STRIDE, CREDIT = 256 };
/* The last eighth of the queue lets the inferences under way finish. */
enum { NEARLY_FULL = QUEUE_RECORDS / 8 * 7 };

/* It spares a span two calls, and glibc keeps a little room for it in libraries that are loaded late. A plugin that has
 * these sources would need such room for all its own variables too, so only the shared libraries ask for it. */
#if defined(__GLIBC__) && defined(LS_OWN_LIBRARY)
__attribute__((tls_model("initial-exec")))
#endif
static _Thread_local Thread *own_threads;
static pthread_key_t exit_key;
static bool has_exit_key;

static inline void count(_Atomic uint64_t *own) { POKE(*own, PEEK(*own) + 1); }

static void retire(Thread *thread)
{
    thread->client->held -= thread->credit;
    thread->credit = thread->depth = 0;
    pthread_mutex_lock(&ls_lock);
    thread->is_idle = true;
    if (thread->client->is_finished)
        ls_clear(&thread->queue);
    pthread_mutex_unlock(&ls_lock);
}

void ls_leave(Client *client)
{
    for (Thread **link = &own_threads, *thread; (thread = *link);) {
        if (!client || thread->client == client) {
            *link = thread->sibling;
            retire(thread);
        } else {
            link = &thread->sibling;
        }
    }
}

static void on_thread_exit(void *unused)
{
    (void)unused;
    ls_leave(NULL);
}

void ls_prepare_threads(void) { has_exit_key = !pthread_key_create(&exit_key, on_thread_exit); }
void ls_forget_threads(void) { own_threads = NULL; }

static __attribute__((noinline)) Thread *join(Client *client)
{
    int saved = errno;
    ls_start(client);
    pthread_mutex_lock(&ls_lock);
    Thread *thread = client->threads;
    while (thread && !thread->is_idle)
        thread = thread->next;
    if (!thread && (thread = calloc(1, sizeof *thread))) {
        thread->client = client;
        thread->next = client->threads;
        client->threads = thread;
    }
    if (thread) {
        thread->is_idle = false;
        thread->id = (uint32_t)syscall(SYS_gettid);
        thread->sibling = own_threads;
        own_threads = thread;
    }
    pthread_mutex_unlock(&ls_lock);
    if (has_exit_key)
        pthread_setspecific(exit_key, &exit_key);
    errno = saved;
    return thread;
}

/* The calling thread's, or NULL if the client is closed. */
static inline Thread *thread_of(Client *client)
{
    if (PEEK(client->deadline))
        return NULL;
    Thread *thread = own_threads;
    while (thread && thread->client != client)
        thread = thread->sibling;
    return thread ? thread : join(client);
}

/* Counts this many more records as held, unless the queue has `most` already. */
static inline bool take_room(Thread *thread, size_t records, size_t most)
{
    if (PEEK(thread->client->held) >= most)
        return false;
    if (thread->credit < records) {
        atomic_fetch_add_explicit(&thread->client->held, CREDIT, memory_order_relaxed);
        thread->credit += CREDIT;
    }
    thread->credit -= records;
    return true;
}

static inline Record *new_record(Thread *thread, size_t most)
{
    if (!take_room(thread, 1, most))
        return NULL;
    Record *record = push_record(&thread->queue);
    thread->credit += !record;
    return record;
}

static inline uint64_t new_guid(Thread *thread)
{
    if (thread->guid == thread->guids_end) {
        thread->guid = atomic_fetch_add(&thread->client->span_guid, GUID_BLOCK);
        thread->guids_end = thread->guid + GUID_BLOCK;
    }
    return (thread->guid += GUID_STRIDE) - GUID_STRIDE;
}

static inline layerscope_span innermost(Thread *thread)
{
    for (; thread->depth; thread->depth--) {
        uint64_t id = PEEK(thread->open[thread->depth - 1].id);
        if (id)
            return (layerscope_span){thread, id, PEEK(thread->open[thread->depth - 1].root)};
    }
    return (layerscope_span){thread, 0, 0};
}

static inline bool is_kept(layerscope_span span)
{
    return span.root > DROPPED && span.root != PEEK(span.thread->spoiled);
}

/* A worker may be the one to lose a span, so each thread that has a part in the inference is told. */
static __attribute__((cold)) void spoil(layerscope_span span)
{
    span.thread->spoiled = span.root;
    for (Thread *thread = span.thread->client->threads; thread; thread = thread->next)
        for (unsigned depth = 0; depth < MOST_OPEN; depth++)
            if (PEEK(thread->open[depth].root) == span.root)
                thread->spoiled = span.root;
}

static inline void note_crossing(Client *client)
{
    if (!PEEK(client->is_crossed))
        client->is_crossed = true;
}

static inline __attribute__((always_inline)) layerscope_span begin(Thread *thread, uint8_t kind, uint64_t subject,
                                                                   layerscope_span parent)
{
    Client *client = thread->client;
    bool is_inside = parent.root & IN_INFERENCE;
    if (!is_inside && PEEK(client->is_paused))
        return (layerscope_span){0};
    layerscope_span span = {thread, new_guid(thread), is_inside || kind != EXECUTION};
    bool is_wanted = is_inside ? is_kept(parent) : PEEK(client->held) < NEARLY_FULL;
    Record *record = is_wanted ? new_record(thread, QUEUE_RECORDS) : NULL;
    count(&thread->recorded);
    if (record) {
        uint64_t time = (uint64_t)now(), head = parent.root > DROPPED ? parent.id : 0;
        span.root = is_inside ? parent.root : time << 1 | span.root;
        *record = (Record){span.id, span.root, head, subject, time, thread->id, kind, 0, 0};
        publish(&thread->queue);
    } else {
        count(&thread->dropped);
        if (is_inside && is_wanted)
            spoil(parent);
    }
    if (thread->depth < MOST_OPEN) {
        POKE(thread->open[thread->depth].id, span.id);
        POKE(thread->open[thread->depth++].root, span.root);
    }
    return span;
}

static layerscope_span begin_here(Client *client, uint8_t kind, uint64_t subject)
{
    Thread *thread = thread_of(client);
    return thread ? begin(thread, kind, subject, innermost(thread)) : (layerscope_span){0};
}

layerscope_span layerscope_inference_begin(layerscope_network *network)
{
    return network ? begin_here(network->client, INFERENCE, network->guid) : (layerscope_span){0};
}

layerscope_span layerscope_load_begin(layerscope_network *network)
{
    return network ? begin_here(network->client, LOAD, network->guid) : (layerscope_span){0};
}

layerscope_span layerscope_layer_begin(layerscope_layer *layer)
{
    return layer ? begin_here(layer->client, EXECUTION, layer->workload) : (layerscope_span){0};
}

layerscope_span layerscope_span_begin(Client *client, const char *text)
{
    Thread *thread = client ? thread_of(client) : NULL;
    if (!thread)
        return (layerscope_span){0};
    const Name **name = &thread->recent_names[(uintptr_t)text % RECENT_NAMES];
    if (!*name || !text || strcmp((*name)->text, text))
        *name = ls_name(client, text);
    return *name ? begin(thread, EXECUTION, (*name)->workload, innermost(thread)) : (layerscope_span){0};
}

layerscope_span layerscope_layer_begin_in(layerscope_layer *layer, layerscope_span parent)
{
    if (!layer || !parent.thread || parent.thread->client != layer->client || parent.thread->is_stale)
        return layerscope_layer_begin(layer);
    Thread *thread = thread_of(layer->client);
    if (thread && thread != parent.thread)
        note_crossing(layer->client);
    return thread ? begin(thread, EXECUTION, layer->workload, parent) : (layerscope_span){0};
}

/* The calling thread's, if the span is of this process and its client is open. */
static inline Thread *thread_for(layerscope_span span)
{
    return span.thread && !span.thread->is_stale ? thread_of(span.thread->client) : NULL;
}

/* The spans inside it stop being parents too, so that one which is never ended does little harm. */
static inline void unstack(Thread *thread, layerscope_span span)
{
    if (thread == span.thread) {
        for (unsigned depth = thread->depth; depth; depth--)
            if (PEEK(thread->open[depth - 1].id) == span.id) {
                thread->depth = depth - 1;
                return;
            }
    } else {
        note_crossing(thread->client);
        for (unsigned depth = 0; depth < MOST_OPEN; depth++)
            if (PEEK(span.thread->open[depth].id) == span.id)
                atomic_compare_exchange_strong(&span.thread->open[depth].id, &(uint64_t){span.id}, 0);
    }
}

void layerscope_end(layerscope_span span)
{
    Thread *thread = thread_for(span);
    if (!thread)
        return;
    uint64_t time = (uint64_t)now();
    unstack(thread, span);
    /* An end may overfill the queue a little, as its start has been let in. Without it, an inference is incomplete. */
    Record *record = is_kept(span) ? new_record(thread, QUEUE_RECORDS + QUEUE_RECORDS / 8) : NULL;
    if (record) {
        *record = (Record){span.id, span.root, 0, 0, time, thread->id, END, 0, 0};
        publish(&thread->queue);
    } else if (span.root > DROPPED) {
        count(&thread->dropped);
    }
}

/* `value` is a text if `size` is 0. */
static void set(layerscope_span span, const char *key, char letter, const void *value, size_t size)
{
    Thread *thread = key && *key && value ? thread_for(span) : NULL;
    if (!thread || !is_kept(span))
        return;
    char text[MAX_TEXT + PIECE_TEXT], *end = ls_put_utf8(text, key, MAX_KEY);
    *end++ = 0;
    end = size ? mempcpy(end, value, size) : ls_put_utf8(end, value, MAX_VALUE);
    size = (size_t)(end - text);
    size_t pieces = (size + PIECE_TEXT - 1) / PIECE_TEXT, before = thread->queue.pushed;
    bool has_room = take_room(thread, pieces, QUEUE_RECORDS);
    /* Without its attribute, the span would be counted as other work than it did. */
    if (!has_room || !ls_push_attribute(&thread->queue, span.id, span.root, letter, text, size)) {
        spoil(span);
        thread->credit += has_room ? pieces - (thread->queue.pushed - before) : 0;
    }
    publish(&thread->queue);
}

void layerscope_set_text(layerscope_span span, const char *key, const char *value) { set(span, key, 's', value, 0); }
void layerscope_set_float(layerscope_span span, const char *key, double value) { set(span, key, 'f', &value, 8); }

void layerscope_set_bool(layerscope_span span, const char *key, bool value)
{
    set(span, key, 'b', value ? "true" : "false", 0);
}

void layerscope_set_int(layerscope_span span, const char *key, int64_t value)
{
    char digits[21] = "-", *end = put_decimal(digits + (value < 0), value < 0 ? -(uint64_t)value : (uint64_t)value);
    set(span, key, 'i', digits, (size_t)(end - digits));
}
