/* Uses the C library as applications do. Usage: scenes SCENE. It prints its counts of spans. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#define _TIME_BITS 64
#include <inttypes.h>
#include <layerscope.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), _exit(1)))

static layerscope_client *client;
static layerscope_network *network;
static layerscope_layer *conv, *relu;
static layerscope_counter *frames;
static atomic_bool stopping, is_hasty;
static _Atomic int64_t closing_from = INT64_MAX;

#define SECOND INT64_C(1000000000)
#ifdef SYS_clock_gettime64
#undef SYS_clock_gettime
#define SYS_clock_gettime SYS_clock_gettime64
#endif

/* The 5 s for closing are too few on a busy machine, so here they last 100. With HASTY set, they last 1.2. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int status = (int)syscall(SYS_clock_gettime, clock, time);
    int64_t from = atomic_load_explicit(&closing_from, memory_order_relaxed);
    int64_t since = time->tv_sec * SECOND + time->tv_nsec - from;
    if (clock == CLOCK_MONOTONIC && since > 0) {
        from += is_hasty ? since * 25 : since / 25;
        *time = (struct timespec){.tv_sec = from / SECOND, .tv_nsec = (long)(from % SECOND)};
    }
    return status;
}

/* The clock changes its pace a second later, so that no thread sees it go back. */
static void expect_closing(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    atomic_compare_exchange_strong(&closing_from, &(int64_t){INT64_MAX}, (time.tv_sec + 1) * SECOND + time.tv_nsec);
}

static void infer(int count)
{
    for (int frame = 0; frame < count; frame++) {
        layerscope_span inference = layerscope_inference_begin(network);
        layerscope_set_int(inference, "frame", frame);
        layerscope_end(layerscope_layer_begin(conv));
        layerscope_end(layerscope_layer_begin(relu));
        layerscope_end(inference);
        layerscope_counter_add(frames, 1);
    }
}

static void print_counts(void)
{
    layerscope_counts counts = layerscope_stats(client);
    printf("%" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", counts.recorded, counts.sent, counts.unconfirmed,
           counts.dropped);
    fflush(stdout);
}

static void in_threads(int count, void *(*work)(void *), void *argument)
{
    pthread_t threads[8];
    for (int at = 0; at < count; at++)
        CHECK(!pthread_create(&threads[at], NULL, work, argument));
    for (int at = 0; at < count; at++)
        pthread_join(threads[at], NULL);
}

static void everything(void)
{
    setlocale(LC_ALL, "");
    CHECK(!getenv("LOCPATH") || *localeconv()->decimal_point == ',');
    layerscope_network_runtime(network, "my \"own\"", "1.2", 3);
    layerscope_network_note(network, "a note");
    layerscope_layer_input(relu, conv);
    layerscope_layer_shapes(conv, "1x3");
    layerscope_layer_cost(conv, INT64_C(5000000000), -1, "int8");
    layerscope_layer_weights(conv, 27, 108);
    layerscope_layer *odd = layerscope_layer_new(network, "na\xC3\xAFve \xF0\x9F\x99\x82 \\u{41} \xFF\xC3", NULL, NULL);
    layerscope_layer_path(odd, "head/odd");
    layerscope_layer_path(relu, "head/relu");
    layerscope_counter *heat = layerscope_counter_new(client, "Die", LAYERSCOPE_LEVEL,
                                                      "\xC2\xB0"
                                                      "C",
                                                      0.1);
    layerscope_counter_set(heat, 615);
    layerscope_counter_add(layerscope_counter_new(client, "Bytes", LAYERSCOPE_DELTA, NULL, 1), INT64_C(10000000000));
    CHECK(heat == layerscope_counter_new(client, "Die", LAYERSCOPE_LEVEL, NULL, 1));
    layerscope_end(layerscope_load_begin(network));
    infer(10);

    char long_text[2 * 300 + 1] = "";
    for (int at = 0; at < 300; at++)
        strcat(long_text, "\xC3\xA9");
    layerscope_span request = layerscope_span_begin(client, "request"), inference = layerscope_inference_begin(network);
    layerscope_set_text(request, "route", "/caf\xC3\xA9\xED\xA0\x80");
    layerscope_set_text(inference, "long", long_text);
    layerscope_set_text(inference, "empty", "");
    layerscope_set_int(inference, "least", INT64_MIN);
    layerscope_set_float(inference, "third", 1.0 / 3);
    layerscope_set_float(inference, "whole", 2);
    layerscope_set_float(inference, "endless", -INFINITY);
    layerscope_set_bool(inference, "warm", true);
    layerscope_span run = layerscope_layer_begin(conv);
    layerscope_set_int(run, "flops", 7);
    layerscope_end(layerscope_span_begin(client, "im2col"));
    layerscope_end(run);
    layerscope_end(layerscope_layer_begin(odd));
    layerscope_end(inference);
    layerscope_end(request);
}

static void *work_for(void *parent)
{
    layerscope_span run = layerscope_layer_begin_in(conv, *(layerscope_span *)parent);
    layerscope_end(layerscope_span_begin(client, "tile"));
    layerscope_end(run);
    return NULL;
}

static void *end_for(void *span)
{
    layerscope_end(*(layerscope_span *)span);
    return NULL;
}

static void *work_alone(void *unused)
{
    layerscope_layer_new(network, "late", NULL, NULL);
    infer(200);
    return unused;
}

/* The threads come and go. */
static void threads(void)
{
    for (int round = 0; round < 3; round++)
        in_threads(8, work_alone, NULL);
    for (int round = 0; round < 50; round++) {
        layerscope_span inference = layerscope_inference_begin(network);
        in_threads(2, work_for, &inference);
        in_threads(1, end_for, &inference);
    }
}

static pthread_mutex_t working = PTHREAD_MUTEX_INITIALIZER;

static void *keep_working(void *unused)
{
    while (!stopping) {
        pthread_mutex_lock(&working);
        infer(1);
        layerscope_network_note(network, NULL); /* It takes the lock. */
        pthread_mutex_unlock(&working);
        usleep(100);
    }
    return unused;
}

/* AddressSanitizer's own locks do not survive `fork`, so under it the other threads have to be at rest. */
static pid_t fork_safely(void)
{
#ifdef __SANITIZE_ADDRESS__
    pthread_mutex_lock(&working);
    CHECK(layerscope_flush(client, 60));
    pid_t child = fork();
    pthread_mutex_unlock(&working);
    return child;
#else
    return fork();
#endif
}

static void forks(void)
{
    pthread_t busy;
    CHECK(!pthread_create(&busy, NULL, keep_working, NULL));
    while (!layerscope_stats(client).recorded)
        usleep(100);
    for (int round = 0; round < 4; round++) {
        layerscope_span outer = layerscope_span_begin(client, "forking");
        if (!fork_safely()) {
            infer(round);
            layerscope_end(outer);
            exit(0);
        }
        layerscope_end(outer);
        int status;
        CHECK(wait(&status) > 0 && !status);
    }
    stopping = true;
    pthread_join(busy, NULL);
}

static void at_exit(void) { layerscope_end(layerscope_span_begin(client, "at exit")); }

static void exits(void)
{
    pthread_t busy;
    CHECK(!pthread_create(&busy, NULL, keep_working, NULL) && !pthread_detach(busy));
    atexit(at_exit);
    infer(5);
    exit(0);
}

static void *close_it(void *unused)
{
    layerscope_close(client);
    return unused;
}

/* Every call, on handles that are null or closed. */
static void too_late(void)
{
    pthread_t busy;
    CHECK(!pthread_create(&busy, NULL, keep_working, NULL));
    layerscope_span open = layerscope_inference_begin(network);
    expect_closing();
    in_threads(2, close_it, NULL);
    layerscope_set_int(open, "late", 1);
    layerscope_end(open);
    everything();
    stopping = true;
    pthread_join(busy, NULL);
}

static void limits(void)
{
    char name[64];
    for (int at = 0; at < 17000; at++) {
        sprintf(name, "name %d", at);
        layerscope_end(layerscope_span_begin(client, name));
        CHECK(at > 300 || !layerscope_counter_new(client, name, LAYERSCOPE_DELTA, NULL, 1) == (at >= 255));
    }
    layerscope_span nested[100];
    for (int at = 0; at < 100; at++)
        nested[at] = layerscope_span_begin(client, "name 0");
    for (int at = 100; at--;)
        layerscope_end(nested[at]);
    for (int at = 0; layerscope_layer_new(network, name, name, name); at++)
        sprintf(name, "layer %d", at);
}

/* The signal can only be taken here if the library's thread does not take it. */
static void signals(void)
{
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    CHECK(layerscope_flush(client, 60));
    kill(getpid(), SIGUSR1);
    CHECK(layerscope_flush(client, 60));
    CHECK(sigwaitinfo(&wanted, NULL) == SIGUSR1);
    execlp("ls", "ls", "-l", "/proc/self/fd", (char *)NULL);
}

static void *fill_for(void *parent)
{
    layerscope_span run = layerscope_layer_begin_in(relu, *(layerscope_span *)parent);
    while (!layerscope_stats(client).dropped)
        layerscope_end(layerscope_layer_begin(conv));
    layerscope_end(run);
    return NULL;
}

/* Each line is a letter and a number, and is answered with the counts. */
static void obeys(void)
{
    layerscope_span open = {0};
    char letter;
    for (int count; scanf(" %c %d", &letter, &count) == 2; print_counts()) {
        if (letter == 'i')
            infer(count);
        if (letter == 'f')
            CHECK(layerscope_flush(client, 60));
        if (letter == 'b')
            open = count ? layerscope_inference_begin(network) : layerscope_span_begin(client, "outer");
        for (; letter == 'l' && count; count--)
            layerscope_end(layerscope_layer_begin(conv));
        if (letter == 'w')
            in_threads(count, fill_for, &open);
        if (letter == 'e')
            layerscope_end(open);
    }
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {{"everything", everything}, {"threads", threads}, {"forks", forks},     {"exits", exits},
                  {"too_late", too_late},     {"limits", limits},   {"signals", signals}, {"obeys", obeys}};
    CHECK(count == 2);
    is_hasty = getenv("HASTY");
    atexit(expect_closing);
    client = layerscope_connect(NULL);
    network = layerscope_network_new(client, "detector");
    conv = layerscope_layer_new(network, "conv", "Conv2d", "cpu");
    relu = layerscope_layer_new(network, "relu", "ReLU", "cpu");
    frames = layerscope_counter_new(client, "Frames", LAYERSCOPE_DELTA, "frames", 1);
    for (size_t at = 0; at < sizeof scenes / sizeof *scenes; at++)
        if (!strcmp(scenes[at].name, arguments[1]))
            scenes[at].play();
    expect_closing();
    layerscope_close(client);
    print_counts();
}
