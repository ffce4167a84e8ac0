/* Gives llama.cpp batches, as its server would. Usage: batches MODEL STEP...
 *
 * A step is `wait`, or a letter and SEQUENCE,POSITION,TOKENS. The letter says whose results are wanted: `l` the last
 * token's, `a` all, `n` none, and `u` leaves that unsaid. Each batch is evaluated on a thread of its own, as in Go.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <llama.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct llama_context *context;
static atomic_int waited;

/* Only `wait` is idle time, and it takes none. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int status = (int)syscall(SYS_clock_gettime, clock == CLOCK_PROCESS_CPUTIME_ID ? CLOCK_MONOTONIC : clock, time);
    time->tv_sec += clock == CLOCK_MONOTONIC ? waited : 0;
    return status;
}

static void *evaluate(void *step)
{
    char wanted;
    int sequence, position, count;
    if (sscanf(step, "%c%d,%d,%d", &wanted, &sequence, &position, &count) != 4) {
        waited += 1000;
        return NULL;
    }
    llama_memory_seq_rm(llama_get_memory(context), sequence, position, -1);
    llama_batch batch = llama_batch_init(count, 0, 1);
    for (int at = 0; at < count; at++) {
        batch.token[at] = 300;
        batch.pos[at] = position + at;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = sequence;
        batch.logits[at] = wanted == 'a' || (wanted == 'l' && at == count - 1);
    }
    batch.n_tokens = count;
    batch.logits = wanted == 'u' ? NULL : batch.logits;
    llama_decode(context, batch);
    return NULL;
}

int main(int count, char **arguments)
{
    struct llama_context_params options = llama_context_default_params();
    options.n_threads = options.n_threads_batch = 1;
    options.n_seq_max = 2;
    context = llama_init_from_model(llama_model_load_from_file(arguments[1], llama_model_default_params()), options);
    for (int at = 2; at < count; at++) {
        pthread_t thread;
        assert(!pthread_create(&thread, NULL, evaluate, arguments[at]) && !pthread_join(thread, NULL));
    }
}
