/* A client's life: connecting, flushing and closing, and what happens at exit and after `fork`. */
#include "library.h"

#include <poll.h>
#include <signal.h>
#include <stdarg.h>

#define CLOSING_TIME (5 * SECOND)

pthread_mutex_t ls_lock = PTHREAD_MUTEX_INITIALIZER;

/* Every client that there has been. None is freed, so no late call on a handle can harm the host. */
static _Atomic(Client *) clients;

void ls_warn(Client *client, Trouble trouble, const char *format, ...)
{
    if (client && atomic_fetch_or(&client->warned, trouble) & trouble)
        return;
    int saved = errno;
    char line[512] = "layerscope: ";
    va_list values;
    va_start(values, format);
    vsnprintf(strchr(line, 0), sizeof line - 16, format, values);
    va_end(values);
    size_t size = 0;
    for (; line[size]; size++)
        line[size] = (unsigned char)line[size] < ' ' ? ' ' : line[size];
    line[size++] = '\n';
    /* Standard error may be a pipe that nobody reads any more. */
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    if (write(STDERR_FILENO, line, size) < 0 && errno == EPIPE && !sigismember(&before, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = saved;
}

void ls_start(Client *client)
{
    if (PEEK(client->is_started) || PEEK(client->deadline) || atomic_exchange(&client->is_started, true))
        return;
    Sender *sender = calloc(1, sizeof *sender);
    int error = ENOMEM;
    if (sender) {
        *sender = (Sender){.client = client, .stale = client->sender, .out = ls_buffer(), .in = ls_buffer()};
        client->sender = sender;
        /* The thread inherits this mask, so none of the host's signals goes to it. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        if (!(error = pthread_create(&thread, NULL, ls_send, sender)))
            pthread_detach(thread);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (error) {
        ls_warn(client, ALWAYS, "cannot start a thread, so nothing is sent: %s", strerror(error));
        client->held += QUEUE_RECORDS;
        client->is_finished = true;
    }
}

static void before_fork(void) { pthread_mutex_lock(&ls_lock); }
static void after_fork(void) { pthread_mutex_unlock(&ls_lock); }

/* The child keeps the declarations. The queues and the sender may be half changed, so they are left alone. */
static void renew(Client *client)
{
    if (client->fd >= 0)
        close(client->fd);
    client->fd = -1;
    for (Thread *thread = client->threads, *next; thread; thread = next) {
        next = thread->next;
        thread->is_stale = true;
        thread->next = client->stale_threads;
        client->stale_threads = thread;
    }
    client->threads = NULL;
    for (unsigned uid = 0; uid < client->counter_count; uid++) {
        Counter *counter = client->counters[uid];
        counter->reported = counter->is_level || counter->value < 0 ? 0 : counter->value;
    }
    client->held = 0;
    client->sent = client->unconfirmed = client->lost = 0;
    client->is_started = client->is_finished = client->is_paused = false;
    client->is_forked = true;
}

static void in_child(void)
{
    for (Client *client = clients; client; client = client->next)
        renew(client);
    ls_forget_threads();
    after_fork();
}

static void prepare(void)
{
    ls_know_labels();
    ls_prepare_threads();
    pthread_atfork(before_fork, after_fork, in_child);
}

static bool is_disabled(void)
{
    const char *value = getenv("LAYERSCOPE_DISABLE");
    return value && *value && strcmp(value, "0");
}

Client *layerscope_connect(const char *address)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!address && (!(address = getenv("LAYERSCOPE_ADDRESS")) || !*address))
        address = "127.0.0.1:7317";
    Client *client = is_disabled() ? NULL : calloc(1, sizeof *client);
    if (!client || !ls_parse_address(&client->address, address) ||
        !(client->names = calloc(2 * MOST_NAMES, sizeof *client->names))) {
        free(client);
        return NULL;
    }
    pthread_once(&once, prepare);
    client->description = client->credentials = client->tags = ls_buffer();
    client->fd = -1;
    client->guid = 1;
    client->span_guid = FIRST_GUID;
    ls_read_environment(client);
    pthread_mutex_lock(&ls_lock);
    client->next = clients;
    clients = client;
    pthread_mutex_unlock(&ls_lock);
    ls_start(client);
    return client;
}

layerscope_counts layerscope_stats(Client *client)
{
    if (!client)
        return (layerscope_counts){0};
    bool is_final = client->deadline && (client->is_finished || now() > client->deadline);
    layerscope_counts counts = {0, client->sent, client->unconfirmed, client->lost};
    for (Thread *thread = client->threads; thread; thread = thread->next) {
        counts.dropped += thread->dropped;
        counts.recorded += thread->recorded;
    }
    if (is_final && counts.recorded >= counts.sent + counts.unconfirmed)
        counts.dropped = counts.recorded - counts.sent - counts.unconfirmed;
    return counts;
}

bool layerscope_flush(Client *client, double seconds)
{
    if (!client || !client->is_started)
        return true;
    int64_t asked = now(), latest = client->flush_asked;
    while (latest < asked && !atomic_compare_exchange_weak(&client->flush_asked, &latest, asked)) {
    }
    while (client->flushed < asked && !client->is_finished && (double)(now() - asked) < seconds * 1e9)
        poll(NULL, 0, 1);
    return client->flushed >= asked || (client->is_finished && !layerscope_stats(client).dropped);
}

/* Says whether this call is the first. */
static bool begin_closing(Client *client)
{
    return atomic_compare_exchange_strong(&client->deadline, &(int64_t){0}, now() + CLOSING_TIME);
}

/* It takes no lock, as `exit` may be called in a signal handler. A sender that is stuck in a call is left behind. */
static void await_closing(Client *client)
{
    while (client->is_started && !client->is_finished && now() < client->deadline + SECOND / 10)
        poll(NULL, 0, 1);
}

static void tell_of_loss(Client *client)
{
    layerscope_counts counts = layerscope_stats(client);
    if (counts.recorded > counts.sent + counts.unconfirmed || counts.unconfirmed)
        ls_warn(client, ALWAYS, "of %" PRIu64 " spans, %" PRIu64 " were dropped and %" PRIu64 " are unconfirmed",
                counts.recorded, counts.recorded - counts.sent - counts.unconfirmed, counts.unconfirmed);
}

void layerscope_close(Client *client)
{
    if (!client || !begin_closing(client))
        return;
    await_closing(client);
    tell_of_loss(client);
    ls_leave(client);
    if (client->is_finished) {
        ls_free_idle_queues(client, true);
        pthread_mutex_lock(&ls_lock);
        free(client->description.data);
        client->description = ls_buffer();
        pthread_mutex_unlock(&ls_lock);
    }
}

/* This runs after the host's `atexit` handlers and static destructors, so their spans are sent too. */
static __attribute__((destructor(101))) void close_all(void)
{
    for (Client *client = clients; client; client = client->next) {
        bool is_first = begin_closing(client);
        await_closing(client);
        if (is_first)
            tell_of_loss(client);
    }
}
