/* The sender's thread. Each connection has a new stream: resuming is the relay's job. */
#include "library.h"

#include <locale.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/utsname.h>

/* As in link.py. */
#define HEARTBEAT_PERIOD (2 * SECOND)
#define SILENCE (10 * SECOND)
enum { TICK_MS = 10, LONGEST_COMMAND = 1 << 18, MOST_WAITING = 1 << 26 };

static void add_hello(Sender *sender)
{
    Packets *out = &sender->out;
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    uint64_t unix_ns = wall.tv_sec < 0 ? 0 : (uint64_t)(wall.tv_sec * SECOND + wall.tv_nsec),
             monotonic_ns = (uint64_t)now();
    /* Early in a boot there is no randomness, and the id then only has to differ from others. */
    uint64_t id[2] = {unix_ns, monotonic_ns ^ (uint64_t)getpid() << 40};
    (void)!getrandom(id, sizeof id, GRND_NONBLOCK);
    struct utsname system = {0};
    uname(&system);
    size_t body = ls_open_packet(out, LINK(HELLO));
    ls_add(out, id, sizeof id);
    ls_add(out, sender->client->credentials.data, sender->client->credentials.size);
    add64(out, 0);
    ls_add_text(out, system.nodename, strlen(system.nodename));
    add64(out, unix_ns);
    add64(out, monotonic_ns);
    ls_add(out, sender->client->tags.data, sender->client->tags.size);
    add32(out, 0);
    ls_close_packet(out, body);
}

static void open_timeline(Sender *sender)
{
    sender->stream.is_acked = true;
    ls_list_counters(sender);
    ls_add_timeline_directory(&sender->out);
    ls_add_known_labels(&sender->out);
}

/* A link is told of each change, a file once at its end, and any other peer never. */
static void add_loss(Sender *sender, bool is_last)
{
    Client *client = sender->client;
    struct Stream *stream = &sender->stream;
    if (!stream->is_linked && !(is_last && client->address.kind == TO_FILE))
        return;
    layerscope_counts counts = layerscope_stats(client);
    uint64_t settled = counts.sent + counts.unconfirmed + stream->encoded - stream->spans_confirmed;
    uint64_t dropped = is_last && counts.recorded > settled ? counts.recorded - settled : counts.dropped;
    if (dropped > sender->loss_told) {
        size_t body = ls_open_packet(&sender->out, LINK(LOSS));
        ls_add(&sender->out, (uint64_t[4]){dropped - stream->loss_before}, 32);
        ls_close_packet(&sender->out, body);
        sender->loss_told = dropped;
    }
    if (counts.unconfirmed > sender->unconfirmed_told) {
        char text[160];
        int size = sprintf(
            text, "An earlier connection broke with %" PRIu64 " spans unconfirmed, which its recording may lack.",
            counts.unconfirmed - sender->unconfirmed_told);
        size_t body = ls_open_packet(&sender->out, LINK(NOTE));
        ls_add_text(&sender->out, text, (size_t)size);
        ls_close_packet(&sender->out, body);
        sender->unconfirmed_told = counts.unconfirmed;
    }
}

static void settle(Sender *sender, uint64_t spans, int64_t flush)
{
    sender->client->sent += spans - sender->stream.spans_confirmed;
    sender->stream.spans_confirmed = spans;
    if (flush > sender->client->flushed)
        sender->client->flushed = flush;
}

static void confirm(Sender *sender, uint64_t offset)
{
    struct Stream *stream = &sender->stream;
    unsigned done = 0;
    for (; done < stream->mark_count && stream->marks[done].offset <= offset; done++)
        settle(sender, stream->marks[done].spans, stream->marks[done].flush);
    memmove(stream->marks, stream->marks + done, (stream->mark_count -= done) * sizeof *stream->marks);
}

/* Adds a batch of spans with all else that is due, and says whether the queues were emptied. */
static bool fill(Sender *sender)
{
    Client *client = sender->client;
    struct Stream *stream = &sender->stream;
    Packets *out = &sender->out;
    int64_t deadline = client->deadline, flush = client->flush_asked;
    size_t before = out->size;
    bool is_all = ls_drain(sender), is_asked = is_all && flush > stream->flush;
    /* The last second is for saying what was lost. */
    stream->is_ending = deadline && (is_all || now() > deadline - SECOND);
    stream->flush = is_asked ? flush : stream->flush;
    ls_sample_counters(sender, stream->is_ending);
    stream->offset += out->size - before;
    if (stream->is_linked && (out->size > before || is_asked)) {
        stream->mark_count += stream->mark_count < sizeof stream->marks / sizeof *stream->marks;
        stream->marks[stream->mark_count - 1].offset = stream->offset;
        stream->marks[stream->mark_count - 1].spans = stream->encoded;
        stream->marks[stream->mark_count - 1].flush = stream->flush;
    }
    add_loss(sender, stream->is_ending);
    if (stream->is_linked && stream->is_ending)
        ls_open_packet(out, LINK(LINK_END));
    else if (stream->is_linked && (is_asked || now() > stream->wrote_at + HEARTBEAT_PERIOD))
        ls_open_packet(out, LINK(HEARTBEAT));
    return is_all;
}

static void obey(Sender *sender, uint32_t type, const char *body, size_t size)
{
    if (type == REQUEST_DIRECTORY) {
        ls_list_counters(sender);
        ls_add_timeline_directory(&sender->out);
    } else if (type == PERIODIC_SELECTION) {
        ls_select_counters(sender, body, size);
    } else if (type == PER_JOB_SELECTION) { /* The echo says that no counter was selected. */
        size_t echo = ls_open_packet(&sender->out, type);
        ls_add(&sender->out, body, size < 8 ? 0 : 8);
        ls_close_packet(&sender->out, echo);
    } else if (type == ACTIVATE || type == DEACTIVATE) {
        sender->client->is_paused = type == DEACTIVATE;
    }
}

/* This and those below give the reason, if the connection cannot go on. */
static const char *hear(Sender *sender, uint32_t type, const char *body, size_t size)
{
    struct Stream *stream = &sender->stream;
    size_t before = sender->out.size;
    uint64_t number = 0;
    memcpy(&number, body, size < 8 ? size : 8);
    if (type == LINK(ACCEPT) && !stream->is_linked && !stream->is_acked) {
        stream->is_linked = stream->takes_attributes = true;
        stream->is_compact = (uint8_t)number == 1;
        add_hello(sender);
        return NULL;
    } else if (type == LINK(DECLINE) && !stream->is_linked) {
        stream->takes_attributes = true;
        stream->is_compact |= (uint8_t)number == 1;
    } else if (type == LINK(REFUSE) && stream->is_linked) {
        ls_warn(sender->client, REFUSED, "the collector refused the stream: %.*s", size < 8 ? 0 : (int)size - 8,
                body + (size < 8 ? 0 : 8));
        return "";
    } else if (type == LINK(RESUME) && stream->is_linked && number != stream->offset) {
        return "it asked to resume";
    } else if (type == LINK(CONFIRM) && number <= stream->offset) {
        confirm(sender, number);
    } else if (type == LINK(LINK_END) && stream->is_ending) {
        confirm(sender, stream->offset);
        stream->has_ended = true;
    } else if (type == ACK && !stream->is_acked) {
        sender->has_met_collector = true;
        open_timeline(sender);
    } else if (stream->is_acked && !stream->is_ending) {
        obey(sender, type, body, size);
    }
    stream->offset += sender->out.size - before;
    return sender->out.size > MOST_WAITING ? "it asks, and does not read" : NULL;
}

static const char *receive(Sender *sender)
{
    Packets *in = &sender->in;
    char data[4096];
    ssize_t size = read(sender->client->fd, data, sizeof data);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
    if (!size) {
        sender->stream.has_ended |= sender->stream.is_ending && !sender->stream.is_linked && !sender->out.size;
        return "it closed the connection";
    }
    sender->stream.heard_at = now();
    ls_add(in, data, (size_t)size);
    const char *reason = NULL;
    size_t at = 0;
    for (uint32_t header[2]; !reason && at + HEADER_SIZE <= in->size; at += HEADER_SIZE + header[1]) {
        memcpy(header, in->data + at, HEADER_SIZE);
        if (header[0] & 0xFFFF || header[1] > LONGEST_COMMAND)
            return "the peer is not a collector";
        if (at + HEADER_SIZE + header[1] > in->size)
            break;
        reason = hear(sender, header[0], in->data + at + HEADER_SIZE, header[1]);
    }
    if (at)
        memmove(in->data, in->data + at, in->size -= at);
    return reason;
}

/* This thread blocks all signals, so a broken pipe is only an error. */
static const char *transmit(Sender *sender)
{
    struct Stream *stream = &sender->stream;
    Packets *out = &sender->out;
    if (has_failed(out) || has_failed(&sender->in))
        return strerror(ENOMEM);
    if (stream->written < out->size) {
        ssize_t size = write(sender->client->fd, out->data + stream->written, out->size - stream->written);
        if (size < 0)
            return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
        stream->written += (size_t)size;
        stream->spans_written = stream->encoded;
        stream->wrote_at = now();
    }
    if (stream->written == out->size) {
        stream->written = out->size = 0;
        if (!stream->is_linked)
            settle(sender, stream->encoded, stream->flush);
    }
    return NULL;
}

static const char *run_stream(Sender *sender)
{
    Client *client = sender->client;
    struct Stream *stream = &sender->stream;
    bool is_file = client->address.kind == TO_FILE;
    ls_add_metadata(&sender->out, !is_file);
    stream->offset = sender->out.size;
    stream->heard_at = now();
    if (is_file) {
        stream->takes_attributes = true;
        open_timeline(sender);
    }
    for (int64_t linger = 0, tidy_at = 0;;) {
        bool may_rest = stream->is_acked && !stream->is_ending && !sender->out.size ? fill(sender) : !sender->out.size;
        const char *reason = transmit(sender);
        if (!reason && stream->is_ending && !stream->is_linked && !sender->out.size) {
            /* Closing a socket with a command unread would discard what is still on its way. */
            if (!linger && !is_file && !shutdown(client->fd, SHUT_WR))
                linger = now() + SECOND;
            stream->has_ended = now() > linger;
        }
        if (!reason && !stream->has_ended) {
            struct pollfd wait = {client->fd, (short)((is_file ? 0 : POLLIN) | (sender->out.size ? POLLOUT : 0)), 0};
            if (poll(&wait, 1, may_rest || sender->out.size ? TICK_MS : 0) > 0 && wait.revents & ~POLLOUT)
                reason = is_file ? strerror(EPIPE) : receive(sender);
        }
        if (reason || stream->has_ended)
            return stream->has_ended ? NULL : reason;
        int64_t time = now();
        if (client->deadline && time > client->deadline)
            return "it did not take all in time";
        if ((stream->is_linked || !stream->is_acked) && time > stream->heard_at + SILENCE)
            return "it was silent for 10 s";
        if (time > tidy_at) {
            ls_free_idle_queues(client, false);
            tidy_at = time + SECOND;
        }
    }
}

/* Counts what the stream leaves unsettled, and undoes its collector's commands. */
static void abandon(Sender *sender)
{
    Client *client = sender->client;
    struct Stream *stream = &sender->stream;
    client->unconfirmed += stream->spans_written - stream->spans_confirmed;
    client->lost += stream->encoded - stream->spans_written;
    client->is_paused = false;
    sender->floor = sender->newest_root;
    *stream = (struct Stream){.loss_before = sender->loss_told};
    free(sender->out.data);
    free(sender->in.data);
    sender->out = sender->in = ls_buffer();
    ls_disconnect(client);
}

static bool has_records(Client *client)
{
    Thread *thread = client->threads;
    while (thread && !ls_ready(&thread->queue, 1))
        thread = thread->next;
    return thread;
}

static void keep_connecting(Sender *sender)
{
    Client *client = sender->client;
    const Address *address = &client->address;
    const char *colon = *address->port ? ":" : "";
    for (int64_t pause = SECOND / 20;; pause = pause < SECOND ? 2 * pause : pause) {
        bool was_closing = client->deadline;
        const char *reason = ls_open(client);
        if (reason)
            ls_warn(client, UNREACHABLE, "cannot reach %.300s%s%s: %s", address->name, colon, address->port, reason);
        else if ((reason = run_stream(sender)) && *reason)
            ls_warn(client, BROKEN, "lost %.300s%s%s: %s", address->name, colon, address->port, reason);
        abandon(sender);
        /* A program that never had a collector exits promptly. */
        if (!reason || address->kind == TO_FILE || (was_closing && !(sender->has_met_collector && has_records(client))))
            return;
        int64_t until = now() + (was_closing ? SECOND / 10 : pause);
        while (now() < until && (was_closing ? now() <= client->deadline : !client->deadline))
            poll(NULL, 0, TICK_MS);
        if (client->deadline && now() > client->deadline)
            return;
    }
}

void *ls_send(void *state)
{
    Sender *sender = state;
    Client *client = sender->client;
    pthread_setname_np(pthread_self(), "layerscope");
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (plain && uselocale(plain) && (sender->batch = malloc(BATCH_ROOM * sizeof(Record))))
        keep_connecting(sender);
    uselocale(LC_GLOBAL_LOCALE);
    if (plain)
        freelocale(plain);
    free(sender->batch);
    sender->batch = NULL;
    /* A file that has failed takes no more, so later spans are dropped without being queued. */
    client->held += QUEUE_RECORDS;
    client->is_finished = true;
    return NULL;
}
