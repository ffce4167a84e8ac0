/* The CPU time of a span on its own thread, against two readings of the clock. Usage: native_spans THREADS */
#include <layerscope.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 41, SPANS = 160000, IN_AN_INFERENCE = 100 };
enum { CLOCKS, LAYER, NAMED, WITH_ATTRIBUTE, KINDS };

static layerscope_client *client;
static layerscope_network *network;
static layerscope_layer *layer;
static pthread_barrier_t barrier;
static int threads;

static double read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline void run(int kind, int at)
{
    if (kind == CLOCKS) {
        struct timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        clock_gettime(CLOCK_MONOTONIC, &time);
        return;
    }
    layerscope_span span = kind == NAMED ? layerscope_span_begin(client, "preprocess") : layerscope_layer_begin(layer);
    if (kind == WITH_ATTRIBUTE)
        layerscope_set_int(span, "tokens", at);
    layerscope_end(span);
}

/* It prints a line for each round and kind. The queue is emptied between those, so that nothing is dropped. */
static void *work(void *unused)
{
    for (int turn = 0; turn < ROUNDS * KINDS; turn++) {
        int kind = turn % KINDS, count = SPANS / threads / (kind == WITH_ATTRIBUTE ? 2 : 1);
        pthread_barrier_wait(&barrier);
        double start = read_clock(CLOCK_THREAD_CPUTIME_ID);
        for (int done = 0; done < count; done += IN_AN_INFERENCE) {
            layerscope_span inference = layerscope_inference_begin(kind == CLOCKS ? NULL : network);
            for (int at = kind != CLOCKS; at < IN_AN_INFERENCE; at++)
                run(kind, at);
            layerscope_end(inference);
        }
        printf("%d %f\n", kind, (read_clock(CLOCK_THREAD_CPUTIME_ID) - start) / count);
        if (pthread_barrier_wait(&barrier))
            layerscope_flush(client, 60);
    }
    return unused;
}

int main(int count, char **arguments)
{
    pthread_t workers[threads = count > 1 ? atoi(arguments[1]) : 1];
    client = layerscope_connect(NULL);
    network = layerscope_network_new(client, "benchmark");
    layer = layerscope_layer_new(network, "layer", NULL, NULL);
    pthread_barrier_init(&barrier, NULL, threads);
    for (int at = 0; at < threads; at++)
        pthread_create(&workers[at], NULL, work, NULL);
    for (int at = 0; at < threads; at++)
        pthread_join(workers[at], NULL);
    layerscope_close(client);
    layerscope_counts counts = layerscope_stats(client);
    return !counts.sent || counts.sent != counts.recorded;
}
