/* What an inference's thread used, and what held it up. _spans/twin_usage.py has the rules. */
#include "kernel.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef RUSAGE_THREAD
#define RUSAGE_THREAD RUSAGE_SELF
#endif

enum { BRIEF_NS = 100000, LEAST_OFF_CPU_NS = 20000, MEMORY_NS = 4000000 };

#ifdef __APPLE__
enum { HIGH_WATER_UNIT = 1 };
#else
enum { HIGH_WATER_UNIT = 1024 };
#endif

static _Thread_local Reading latest = {.time = -BRIEF_NS};
static _Thread_local int64_t memory_read_at = -MEMORY_NS;
/* A collection holds the GIL, and so stops the Python code of every thread. */
static int64_t collecting_since, collected_ns;

/* For gc.callbacks. */
PyObject *time_collection(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count && PyUnicode_Check(arguments[0]) && PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
        collecting_since = now();
    } else if (collecting_since) {
        collected_ns += now() - collecting_since;
        collecting_since = 0;
    }
    Py_RETURN_NONE;
}

static void read_latest(void)
{
    struct rusage used = {0};
    struct timespec cpu = {0};
    getrusage(RUSAGE_THREAD, &used);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu);
    latest = (Reading){now(), cpu.tv_sec * INT64_C(1000000000) + cpu.tv_nsec, 0, used.ru_minflt + used.ru_majflt,
                       used.ru_nivcsw, used.ru_nvcsw, (int64_t)used.ru_maxrss * HIGH_WATER_UNIT};
}

/* 0 if unknown. No descriptor is kept: the application may close it, and after a fork it would be the parent's. */
static int64_t resident_bytes(void)
{
    char text[64] = {0};
    int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    const char *second = read(file, text, sizeof text - 1) > 0 ? strchr(text, ' ') : NULL;
    close(file);
    return second ? strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE) : 0;
}

/* At the end of a span inside it. */
void usage_sample(Span *inference, int64_t time)
{
    if (!inference->open)
        return;
    int64_t resident = resident_bytes();
    inference->sampled_at = time;
    inference->peak = Py_MAX(inference->peak, resident);
}

/* Gives the inference's start, which is after any reading. */
int64_t usage_begin(Span *span, int64_t start)
{
    if (start - latest.time >= BRIEF_NS) {
        read_latest();
        start = span_time();
    }
    span->measured = true;
    span->started_at = span->sampled_at = start;
    span->peak = 0;
    span->usage = latest;
    span->usage.gc = collected_ns;
    return start;
}

static void push_usage(Span *span, const char *key, int64_t value)
{
    char text[40 + PIECE_TEXT];
    if (value > 0 && length_of(span->site->queue) < span->site->queue->capacity)
        push_attribute(span, 'u', text, put_decimal(stpcpy(text, key) + 1, (uint64_t)value) - text);
}

static void push_memory(Span *span, int64_t end)
{
    int64_t resident = 0, peak = span->peak;
    if (latest.high_water > span->usage.high_water)
        peak = Py_MAX(peak, latest.high_water);
    if (peak || end - memory_read_at >= MEMORY_NS) {
        memory_read_at = end;
        resident = resident_bytes();
    }
    push_usage(span, "resident_bytes", resident);
    push_usage(span, "peak_bytes", peak > resident ? peak : 0);
    if (span->inference && span->inference->measured)
        span->inference->peak = Py_MAX(span->inference->peak, Py_MAX(peak, resident));
}

void usage_end(Span *span, int64_t end)
{
    int64_t duration = end - span->started_at;
    if (duration < BRIEF_NS || span->thread != (uint32_t)PyThreadState_Get()->native_thread_id)
        return;
    read_latest();
    const Reading *before = &span->usage;
    int64_t off_cpu = Py_MIN(end - Py_MIN(before->time, span->started_at) - (latest.cpu - before->cpu), duration);
    push_usage(span, "gc_ns", Py_MIN(collected_ns - before->gc, duration));
    push_usage(span, "off_cpu_ns", off_cpu >= LEAST_OFF_CPU_NS ? off_cpu : 0);
    push_usage(span, "page_faults", latest.page_faults - before->page_faults);
    push_usage(span, "preemptions", latest.preemptions - before->preemptions);
    push_usage(span, "waits", latest.waits - before->waits);
    push_memory(span, end);
}
