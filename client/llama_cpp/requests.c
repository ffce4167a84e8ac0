/* Tells prompts from steps, and one request from the next. llama.cpp says neither, so it goes by the batches. */
#include "preload.h"

enum { MOST_CONTEXTS = 64, MOST_SEQUENCES = 1024, LONGEST_DRAFT = 100, SEVERAL = -1, UNKNOWN = -1 };
#define LONGEST_PAUSE (SECOND / 10 * 8) /* Under the second that scripts often sleep for. */

struct History {
    void *context;
    uint64_t turn; /* When it was last asked for. */
    Work last;
    int64_t idle_clock;
    int32_t ends[MOST_SEQUENCES]; /* The least position at which each sequence can go on. */
};

/* A context is used by one thread at a time, though not always the same. The longest unused makes way. */
History *history_of(void *context)
{
    static History histories[MOST_CONTEXTS];
    static uint64_t turns;
    pthread_mutex_lock(&preload_lock);
    History *found = histories;
    for (History *each = histories; each < histories + MOST_CONTEXTS && found->context != context; each++)
        if (each->context == context || each->turn < found->turn)
            found = each;
    if (found->context != context)
        *found = (History){.context = context};
    found->turn = ++turns;
    pthread_mutex_unlock(&preload_lock);
    return found;
}

/* It does not advance while the process works, as on an image or with a draft model. */
static int64_t idle_clock(void)
{
    struct timespec used = {0};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return now() - (used.tv_sec * SECOND + used.tv_nsec);
}

/* Or -1, if it is out of range. */
static int32_t sequence_at(const Batch *batch, int32_t at)
{
    int32_t sequence = batch->sequences && batch->sequences[at] ? batch->sequences[at][0] : 0;
    return sequence >= 0 && sequence < MOST_SEQUENCES ? sequence : -1;
}

/* The sequences are at different positions, so the furthest stands for all. It says whether one of them went back. */
static bool read_batch(Work *work, const Batch *batch, void *cache, const History *history)
{
    bool seen[MOST_SEQUENCES] = {0}, went_back = false;
    work->outputs = batch->outputs ? 0 : UNKNOWN;
    for (int32_t at = 0; at < work->tokens; at++) {
        work->outputs += batch->outputs && batch->outputs[at];
        int32_t sequence = sequence_at(batch, at);
        if (sequence < 0 || seen[sequence])
            continue;
        seen[sequence] = true;
        work->sequence = work->sequences++ ? SEVERAL : sequence;
        if (cache) {
            /* Without positions, llama.cpp asks the cache likewise. It aborts for a sequence that the cache lacks. */
            int64_t held = batch->positions ? batch->positions[at] : UNKNOWN;
            if (!batch->positions && !sequence)
                held = api.llama_memory_seq_pos_max(cache, 0) + 1;
            work->context = held > work->context ? held : work->context;
            went_back |= held != UNKNOWN && held < history->ends[sequence];
        }
    }
    return went_back;
}

Work work_of(const History *history, void *context, const Batch *batch, bool is_encoding)
{
    static _Atomic int64_t requests;
    const Work *last = &history->last;
    void *cache = is_encoding ? NULL : api.llama_get_memory(context);
    Work work = {.phase = is_encoding ? ENCODE : NO_PHASE, .context = UNKNOWN, .request = last->request};
    work.tokens = api.knows_batch && batch->count > 0 ? batch->count : 0;
    bool went_back = work.tokens && read_batch(&work, batch, cache, history);
    work.sequences += !work.sequences;
    /* The program has waited for a person or a client, which is no part of any request. */
    bool has_waited = !last->request || idle_clock() > history->idle_clock + LONGEST_PAUSE;
    bool opens = has_waited || is_encoding;
    if (cache && work.tokens) {
        bool is_alone = work.sequence != SEVERAL, is_same = work.sequence == last->sequence;
        bool checks_draft = work.outputs == work.tokens && work.tokens <= LONGEST_DRAFT * work.sequences;
        bool is_step = work.context && (work.tokens == work.sequences || checks_draft);
        /* One token may be all that is new of a cached prompt, or the last chunk of a long one. */
        bool is_midway = last->phase == PREFILL && is_same && !last->outputs;
        work.phase = is_step && !(is_alone && (went_back || has_waited || is_midway)) ? DECODE : PREFILL;
        work.is_mixed = !is_alone || (work.phase == DECODE && !is_same);
        /* A prompt is whole once a token has been asked for. */
        bool is_chunk =
            last->phase == PREFILL && work.context && (!is_alone || (is_same && !went_back && last->outputs <= 0));
        opens |= work.phase == PREFILL && last->phase != ENCODE && !is_chunk;
    }
    work.request = !work.phase ? 0 : opens ? ++requests : work.request;
    return work;
}

void remember(History *history, const Batch *batch, Work work)
{
    /* Backwards for a step, of which only the first token is sure to stay: the others are a draft. */
    for (int32_t done = 0; done < work.tokens && work.phase >= PREFILL; done++) {
        int32_t at = work.phase == DECODE ? (int32_t)work.tokens - 1 - done : done, sequence = sequence_at(batch, at);
        if (sequence >= 0)
            history->ends[sequence] = (int32_t)(1 + (batch->positions ? batch->positions[at] : work.context + at));
    }
    history->last = work;
    history->idle_clock = idle_clock();
}
