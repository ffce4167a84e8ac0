/* The queue: a list of chunks, which go round between its two threads. */
#include "core.h"

#include <stdlib.h>

/* Two batches' worth, so that a busy queue does not keep asking the system for fresh pages. */
enum { MAX_SPARE_CHUNKS = 64 };

bool ls_grow(Records *queue)
{
    /* Only this thread takes spares, so the first cannot go and come back meanwhile. */
    Chunk *chunk = atomic_load(&queue->spare);
    while (chunk && !atomic_compare_exchange_weak(&queue->spare, &chunk, chunk->next)) {
    }
    if (chunk)
        queue->spares--;
    else if (!(chunk = malloc(sizeof(Chunk))))
        return false;
    chunk->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = chunk;
    queue->last = chunk;
    queue->room = CHUNK_RECORDS;
    return true;
}

/* Copies of a fixed size are several times quicker than others this short. */
bool ls_push_attribute(Records *queue, uint64_t guid, uint64_t root, char letter, char *text, size_t size)
{
    memset(text + size, 0, PIECE_TEXT);
    for (Piece *earlier = NULL, *piece; size; text += PIECE_TEXT, size -= piece->length, earlier = piece) {
        if (!(piece = (Piece *)push_record(queue))) {
            if (earlier)
                earlier->letter = earlier->more = false;
            return false;
        }
        piece->guid = guid;
        piece->root = root;
        memcpy(piece->text, text, PIECE_TEXT);
        piece->kind = ATTRIBUTE;
        piece->more = size > PIECE_TEXT;
        piece->length = (uint8_t)(piece->more ? PIECE_TEXT : size);
        piece->letter = letter;
    }
    return true;
}

size_t ls_ready(Records *queue, size_t most)
{
    size_t all = atomic_load_explicit(&queue->published, memory_order_acquire) - queue->taken, count = most;
    if (all <= most || !most)
        return all <= most ? all : 0;
    const Chunk *chunk = queue->first;
    for (size_t at = queue->used + count - 1; count < all; at++, count++) {
        for (; at >= CHUNK_RECORDS; at -= CHUNK_RECORDS)
            chunk = chunk->next;
        const Piece *last = (const Piece *)&chunk->records[at];
        if (last->kind != ATTRIBUTE || !last->more)
            break;
    }
    return count;
}

static void retire_first_chunk(Records *queue)
{
    Chunk *chunk = queue->first;
    queue->first = chunk->next;
    queue->used = 0;
    if (queue->spares >= MAX_SPARE_CHUNKS) {
        free(chunk);
        return;
    }
    queue->spares++;
    chunk->next = atomic_load(&queue->spare);
    while (!atomic_compare_exchange_weak(&queue->spare, &chunk->next, chunk)) {
    }
}

void ls_take(Records *queue, void *to, size_t count)
{
    for (size_t left = count, some; left; left -= some) {
        /* Only now, when a later record shows that the other thread has finished with it. */
        if (queue->used == CHUNK_RECORDS)
            retire_first_chunk(queue);
        some = left < CHUNK_RECORDS - queue->used ? left : CHUNK_RECORDS - queue->used;
        to = (Record *)memcpy(to, queue->first->records + queue->used, some * sizeof(Record)) + some;
        queue->used += (unsigned)some;
    }
    atomic_fetch_add_explicit(&queue->taken, count, memory_order_relaxed);
}

static void free_chunks(Chunk *chunk)
{
    for (Chunk *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

void ls_free_spares(Records *queue)
{
    free_chunks(atomic_exchange(&queue->spare, NULL));
    queue->spares = 0;
}

void ls_clear(Records *queue)
{
    ls_free_spares(queue);
    free_chunks(queue->first);
    memset(queue, 0, sizeof *queue);
}
