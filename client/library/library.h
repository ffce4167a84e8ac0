/* What the library's files share. docs/client-internals.md says how they fit together. */
#ifndef LAYERSCOPE_LIBRARY_H
#define LAYERSCOPE_LIBRARY_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#ifndef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64
#define _TIME_BITS 64
#endif

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#undef LAYERSCOPE_DISABLE
#include "layerscope.h"

#include "../core/core.h"

#pragma GCC visibility push(hidden)

#define SECOND INT64_C(1000000000)
#define PEEK(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
#define POKE(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_relaxed)

typedef layerscope_client Client;
typedef layerscope_counter Counter;
typedef struct layerscope_thread Thread;
typedef struct Sender Sender;

enum { QUEUE_RECORDS = 500000, MOST_OPEN = 64, RECENT_NAMES = 61 };
enum { MOST_NAMES = 16384, MOST_COUNTERS = 256, LONGEST_PATH = 4096 };

typedef struct {
    uint64_t workload;
    char text[];
} Name;

/* One thread's part of one client. It outlives the thread, and then serves the next. */
struct layerscope_thread {
    Client *client;
    Thread *next;    /* Of the client's. */
    Thread *sibling; /* The same thread's, for another client. */
    bool is_idle;    /* Under the lock. */
    bool is_stale;   /* It is from before a fork. */
    uint32_t id;
    uint64_t guid, guids_end;
    size_t credit; /* Records that it may add without asking the client. */
    _Atomic uint64_t recorded, dropped;
    _Atomic uint64_t spoiled; /* The root of an inference that has lost a span or an attribute. */
    unsigned depth;
    struct {
        _Atomic uint64_t id; /* 0 once another thread has ended it. */
        _Atomic uint64_t root;
    } open[MOST_OPEN];
    const Name *recent_names[RECENT_NAMES]; /* By the address of their text, which spares hashing it. */
    Records queue;
    size_t ready; /* The sender's. */
};

struct layerscope_network {
    Client *client;
    uint64_t guid;
    layerscope_network *next;
};

struct layerscope_layer {
    Client *client;
    uint64_t guid, workload;
    layerscope_layer *next;
};

struct layerscope_counter {
    Client *client;
    _Atomic int64_t value;
    int64_t reported; /* The sender's. */
    bool is_level;
    double step;
    char *name, *unit; /* Escaped. */
};

typedef struct {
    enum { TO_TCP, TO_ARMNN, TO_FILE } kind;
    char name[LONGEST_PATH]; /* The host, or the absolute path. */
    char port[6];
} Address;

struct layerscope_client {
    /* Every span reads these, and they seldom change. */
    _Atomic int64_t deadline; /* For closing. It is 0 until then. */
    _Atomic bool is_paused;   /* By the collector. */
    _Atomic bool is_crossed;  /* Some span has involved two threads, so their records have to be merged. */
    _Atomic(Name *) *names;   /* A hash table with twice MOST_NAMES places. */
    char apart[CACHE_LINE];

    _Atomic size_t held; /* Records in the queues, and the threads' credit. */
    _Atomic uint64_t span_guid, guid;
    _Atomic(Thread *) threads;
    _Atomic unsigned counter_count, warned;
    _Atomic bool is_started, is_finished;
    _Atomic uint64_t sent, unconfirmed, lost;
    _Atomic int64_t flush_asked, flushed; /* Times. */

    /* Under the lock. */
    Packets description; /* All that has been declared, which each stream is sent from its start. */
    size_t declared, name_count, name_bytes, counter_bytes;
    Name *overflow; /* Stands for the names past the limit. */
    layerscope_network *networks;
    layerscope_layer *layers;
    Counter *counters[MOST_COUNTERS];
    Thread *stale_threads;
    Sender *sender;
    int fd;

    Client *next;
    bool is_forked;
    Address address;
    Packets credentials, tags; /* Parts of the hello. */
};

/* The state of the sender's thread. */
struct Sender {
    Client *client;
    Sender *stale; /* The one from before a fork. */
    Record *batch;
    Packets out, in;
    bool has_met_collector;
    uint64_t newest_root, floor; /* What belongs to a root up to the floor began on an earlier stream. */
    uint64_t loss_told, unconfirmed_told;
    struct Stream {
        bool is_linked, is_acked, is_compact, takes_attributes, is_ending, has_ended;
        int64_t heard_at, wrote_at;
        size_t written; /* Of `out`. */
        uint64_t offset, loss_before;
        uint64_t encoded, spans_written, spans_confirmed;
        struct {
            uint64_t offset, spans;
            int64_t flush;
        } marks[64]; /* What a confirm of each offset settles. */
        unsigned mark_count;
        int64_t flush;
        size_t described;
        layerscope_network *newest_network;
        unsigned listed;
        bool selected[MOST_COUNTERS];
        int64_t period, sample_at;
    } stream;
};

/* client.c */

/* It guards declarations and the lists of threads, and is never held over I/O. */
extern pthread_mutex_t ls_lock;

typedef enum { ALWAYS, UNREACHABLE = 1, BROKEN = 2, REFUSED = 4, TOO_MUCH = 8, BAD_COUNTER = 16 } Trouble;

/* One line on stderr, once for each client and kind of trouble. */
__attribute__((format(printf, 3, 4))) void ls_warn(Client *client, Trouble trouble, const char *format, ...);

/* Starts the sender, if that has not been done in this process. */
void ls_start(Client *client);

/* spans.c */

void ls_prepare_threads(void);
void ls_forget_threads(void);
void ls_leave(Client *client);

/* wire.c */

enum { METADATA = 0, ACK = 0x10000, COUNTER_DIRECTORY = 0x20000, REQUEST_DIRECTORY = 0x30000 };
enum { PERIODIC_SELECTION = 0x40000, PER_JOB_SELECTION = 0x50000, ACTIVATE = 0x60000, DEACTIVATE = 0x70000 };
enum { TIMELINE_DIRECTORY = 0x04000000, PERIODIC_CAPTURE = 0x0C000000 };
#define LINK(id) (0xF0000000u | (uint32_t)(id) << 16)
enum { ACCEPT, LOSS, HELLO, RESUME, REFUSE, CONFIRM, HEARTBEAT, LINK_END, NOTE, DECLINE };

/* An empty buffer. Once it has failed to grow, its `owner` is set, and it takes no more. */
Packets ls_buffer(void);
static inline bool has_failed(const Packets *buffer) { return buffer->owner; }
void ls_add(Packets *buffer, const void *data, size_t size);
static inline void add32(Packets *buffer, uint32_t value) { ls_add(buffer, &value, 4); }
static inline void add64(Packets *buffer, uint64_t value) { ls_add(buffer, &value, 8); }
void ls_patch(Packets *buffer, size_t at, size_t value);

/* Around a packet of any size. The first gives what the second needs, and is enough for an empty one. */
size_t ls_open_packet(Packets *buffer, uint32_t type);
void ls_close_packet(Packets *buffer, size_t body);

/* A link's text, and one of Arm NN's with its NUL and padding. */
void ls_add_text(Packets *buffer, const char *text, size_t size);
void ls_add_string(Packets *buffer, const char *text);

/* Copies up to `most` characters as valid UTF-8, of 4 bytes each at most, and gives their end. */
char *ls_put_utf8(char *at, const char *text, size_t most);

typedef enum { AS_TEXT, AS_NAME, AS_JSON } Escaping;

/* Up to `most` characters in ASCII, for the caller to free, or NULL. */
char *ls_escape(const char *text, size_t most, Escaping escaping);
char *ls_spell(char *at, double number);

void ls_add_metadata(Packets *out, bool offers_compact);
void ls_add_timeline_directory(Packets *out);
void ls_add_known_labels(Packets *out);

/* `text` is escaped. It gives the label's GUID. */
uint64_t ls_add_label(Packets *out, const char *text);

/* declare.c */

const Name *ls_name(Client *client, const char *text);

/* Adds what the stream has not been told. */
void ls_describe(Sender *sender);

/* counters.c */

void ls_list_counters(Sender *sender);
void ls_select_counters(Sender *sender, const char *body, size_t size);
void ls_sample_counters(Sender *sender, bool is_last);

/* address.c */

bool ls_parse_address(Address *address, const char *text);
void ls_read_environment(Client *client);

/* Sets the client's `fd`, or gives the reason why not. */
const char *ls_open(Client *client);
void ls_disconnect(Client *client);

/* drain.c */

/* Adds a batch of spans, and says whether that was all that the threads had. */
bool ls_drain(Sender *sender);
void ls_free_idle_queues(Client *client, bool even_if_unsent);
enum { BATCH_RECORDS = 16384, BATCH_ROOM = BATCH_RECORDS + MAX_TEXT / PIECE_TEXT + 1 };

/* sender.c */

void *ls_send(void *sender);

#pragma GCC visibility pop

#endif
