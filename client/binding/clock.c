/* A quicker reading of `now`, for spans. Linux's own takes twice as long, as it waits for the processor to drain.
 *
 * Where Linux keeps time by the processor's counter, this reads that directly, and counts on from the latest true
 * reading for up to 0.1 ms. So it stays within some tens of nanoseconds of the truth, and never runs backwards.
 */
#include "kernel.h"

Clock span_clock;

#ifdef HAS_TICKS
enum { TRUSTED_NS = 100000, BRIEFEST_NS = 10000000, LONGEST_NS = 1000000000, MOST_TICKS_A_READING = 400 };

static uint64_t marked_ticks;
static int64_t marked_ns;

void clock_init(void)
{
    char name[8] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    span_clock.has_ticks = file && fgets(name, sizeof name, file) && strcmp(name, "tsc\n") == 0;
    if (file)
        fclose(file);
}

int64_t reset_clock(uint64_t before)
{
    int64_t time = now(), passed = time - marked_ns;
    uint64_t ticks = __builtin_ia32_rdtsc();
    span_clock.trusted = 0;
    if (ticks - before > MOST_TICKS_A_READING) /* The thread was interrupted. */
        return time;
    if (passed >= BRIEFEST_NS) {
        /* Over a longer time the machine may have slept, or moved. A rate counts only once it is found twice. */
        bool is_fair = passed < LONGEST_NS && ticks > marked_ticks;
        uint64_t rate = is_fair ? ((uint64_t)passed << 32) / (ticks - marked_ticks) : 0;
        span_clock.is_steady = rate && Py_MAX(rate, span_clock.rate) - Py_MIN(rate, span_clock.rate) <= rate / 4096;
        span_clock.rate = rate;
        marked_ticks = ticks;
        marked_ns = time;
    }
    span_clock.ticks = ticks;
    span_clock.time = time;
    span_clock.trusted = span_clock.is_steady ? ((uint64_t)TRUSTED_NS << 32) / span_clock.rate : 0;
    return time;
}
#else
void clock_init(void) {}
#endif
