/* Takes records from the threads' queues, and encodes them. */
#include "library.h"

/* Of a queue that has a record ready. */
static const Record *oldest(const Records *queue)
{
    return queue->used == CHUNK_RECORDS ? queue->first->next->records : queue->first->records + queue->used;
}

/* An attribute has no time, and goes at once, so that its pieces stay together. */
static uint64_t next_time(const Thread *thread)
{
    return !thread->ready ? UINT64_MAX : oldest(&thread->queue)->kind == ATTRIBUTE ? 0 : oldest(&thread->queue)->time;
}

static size_t take(Thread *thread, Record *to, size_t count)
{
    ls_take(&thread->queue, to, count);
    thread->ready -= count;
    return count;
}

/* Thread by thread, which is quick and encodes well. Each gets a share of the batch. */
static size_t take_in_turn(Thread *threads, Record *batch, bool *is_all)
{
    size_t count = 0, busy = 0;
    for (Thread *thread = threads; thread; thread = thread->next)
        busy += thread->ready > 0;
    for (Thread *thread = threads; thread; thread = thread->next) {
        if (thread->ready && count < BATCH_RECORDS) {
            size_t share = (BATCH_RECORDS - count + busy - 1) / busy;
            count +=
                take(thread, batch + count, share < thread->ready ? ls_ready(&thread->queue, share) : thread->ready);
            busy--;
        }
        *is_all &= !thread->ready;
    }
    return count;
}

/* In order of time, so that a child comes between its parent's start and end. Whatever led to a record from before
 * `cutoff` had been published by then. */
static size_t take_merged(Thread *threads, Record *batch, uint64_t cutoff, bool *is_all)
{
    for (size_t count = 0;;) {
        Thread *first = NULL;
        uint64_t time = cutoff, limit = cutoff;
        for (Thread *thread = threads; thread; thread = thread->next) {
            uint64_t own = next_time(thread);
            if (own < time)
                limit = time, time = own, first = thread;
            else if (own < limit)
                limit = own;
        }
        if (!first)
            return count;
        do {
            count += take(first, batch + count, 1);
            const Piece *last = (const Piece *)&batch[count - 1];
            if (count >= BATCH_RECORDS && !(last->kind == ATTRIBUTE && last->more)) {
                *is_all = false;
                return count;
            }
        } while (next_time(first) <= limit);
    }
}

/* Leaves out what began on an earlier stream, and gives how many records remain. */
static size_t keep_new(Sender *sender, size_t count)
{
    size_t kept = 0, lost = 0;
    for (const Record *record = sender->batch; record < sender->batch + count; record++) {
        if (record->root > sender->newest_root)
            sender->newest_root = record->root;
        if (record->root <= sender->floor)
            lost += record->kind == END;
        else if (record != &sender->batch[kept++])
            sender->batch[kept - 1] = *record;
    }
    sender->client->lost += lost;
    return kept;
}

bool ls_drain(Sender *sender)
{
    Client *client = sender->client;
    struct Stream *stream = &sender->stream;
    uint64_t cutoff = (uint64_t)now();
    Thread *threads = client->threads;
    for (Thread *thread = threads; thread; thread = thread->next)
        thread->ready = ls_ready(&thread->queue, SIZE_MAX);
    bool is_all = true;
    size_t count = client->is_crossed ? take_merged(threads, sender->batch, cutoff, &is_all)
                                      : take_in_turn(threads, sender->batch, &is_all);
    client->held -= count;
    /* Only now, so that whatever the records refer to has been declared. */
    ls_describe(sender);
    Encoding encoding = {.with_attributes = stream->takes_attributes, .compact = stream->is_compact, .spell = ls_spell};
    ls_encode(&encoding, &sender->out, sender->batch, keep_new(sender, count));
    stream->encoded += encoding.ended;
    return is_all;
}

void ls_free_idle_queues(Client *client, bool even_if_unsent)
{
    pthread_mutex_lock(&ls_lock);
    for (Thread *thread = client->threads; thread; thread = thread->next)
        if (thread->is_idle && thread->queue.first && (even_if_unsent || !ls_ready(&thread->queue, 1)))
            ls_clear(&thread->queue);
    pthread_mutex_unlock(&ls_lock);
}
