/* Counters: their values, their directory, and the samples that the collector asks for. */
#include "library.h"

#include <math.h>

enum { LONGEST_NAME = 200, LONGEST_UNIT = 32, RECORD_BYTES = 64, MOST_DIRECTORY_BYTES = 60000 };
enum { LEAST_PERIOD_US = 10000, FILE_PERIOD_US = 100000, MOST_LAST_SAMPLES = 1024 };

/* Under the lock. It gives the one of this name, which is `wanted` if that is new, or NULL if there is no room. */
static Counter *find_or_add(Client *client, Counter *wanted)
{
    unsigned count = client->counter_count;
    for (unsigned uid = 0; uid < count; uid++)
        if (!strcmp(client->counters[uid]->name, wanted->name))
            return client->counters[uid];
    size_t bytes = client->counter_bytes + RECORD_BYTES + strlen(wanted->name) + strlen(wanted->unit);
    if (count == MOST_COUNTERS || bytes > MOST_DIRECTORY_BYTES)
        return NULL;
    client->counter_bytes = bytes;
    client->counters[count] = wanted;
    client->counter_count++;
    return wanted;
}

Counter *layerscope_counter_new(Client *client, const char *name, layerscope_counter_kind kind, const char *unit,
                                double step)
{
    Counter *wanted = client && !client->deadline ? calloc(1, sizeof *wanted) : NULL, *counter = NULL;
    if (!wanted)
        return NULL;
    wanted->client = client;
    wanted->is_level = kind == LAYERSCOPE_LEVEL;
    wanted->step = step;
    wanted->name = ls_escape(name, LONGEST_NAME, AS_TEXT);
    wanted->unit = ls_escape(unit, LONGEST_UNIT, AS_NAME);
    if (!(step > 0 && isfinite(step)) || !name || !*name) {
        ls_warn(client, BAD_COUNTER, "a counter needs a name, and a step above 0");
    } else if (wanted->name && wanted->unit) {
        pthread_mutex_lock(&ls_lock);
        counter = find_or_add(client, wanted);
        pthread_mutex_unlock(&ls_lock);
        if (!counter)
            ls_warn(client, BAD_COUNTER, "after %u counters, there is no room for %.60s", client->counter_count, name);
    }
    if (counter != wanted) {
        free(wanted->name);
        free(wanted->unit);
        free(wanted);
    }
    return counter;
}

void layerscope_counter_add(Counter *counter, int64_t steps)
{
    if (counter) {
        atomic_fetch_add_explicit(&counter->value, steps, memory_order_relaxed);
        ls_start(counter->client);
    }
}

void layerscope_counter_set(Counter *counter, int64_t steps)
{
    if (counter) {
        POKE(counter->value, steps);
        ls_start(counter->client);
    }
}

static void add_counter(Packets *out, uint32_t uid, const Counter *counter)
{
    size_t start = out->size;
    uint32_t ids[] = {uid << 16 | uid, 0, counter->is_level ? 1u << 16 | 1 : 0}, offsets[] = {32, 0, 0};
    ls_add(out, ids, sizeof ids);
    ls_add(out, &counter->step, sizeof counter->step);
    ls_add(out, offsets, sizeof offsets);
    ls_add_string(out, counter->name);
    ls_patch(out, start + 24, out->size - start);
    ls_add_string(out, "");
    if (*counter->unit) {
        ls_patch(out, start + 28, out->size - start);
        ls_add_string(out, counter->unit);
    }
}

/* As in counter_directory.py, with one category and no devices or sets. */
void ls_list_counters(Sender *sender)
{
    Packets *out = &sender->out;
    struct Stream *stream = &sender->stream;
    uint32_t count = stream->listed = sender->client->counter_count;
    size_t body = ls_open_packet(out, COUNTER_DIRECTORY);
    uint32_t header[] = {0, 24, 0, 24, count ? 1 << 16 : 0, 24}, category[] = {4, count << 16, 12, 12 + 4 * count};
    ls_add(out, header, sizeof header);
    if (count) {
        ls_add(out, category, sizeof category);
        size_t table = out->size;
        for (uint32_t uid = 0; uid < count; uid++)
            add32(out, 0);
        ls_add_string(out, "Application");
        for (uint32_t uid = 0; uid < count; uid++) {
            ls_patch(out, table + 4 * uid, out->size - table);
            add_counter(out, uid, sender->client->counters[uid]);
        }
    }
    ls_close_packet(out, body);
    /* Nobody selects counters for a file, so it gets them all. */
    if (sender->client->address.kind == TO_FILE) {
        memset(stream->selected, true, count);
        stream->period = INT64_C(1000) * FILE_PERIOD_US;
    }
}

void ls_select_counters(Sender *sender, const char *body, size_t size)
{
    struct Stream *stream = &sender->stream;
    uint32_t period = 0;
    memcpy(&period, body, size < 4 ? 0 : 4);
    period = period && period < LEAST_PERIOD_US ? LEAST_PERIOD_US : period;
    memset(stream->selected, false, sizeof stream->selected);
    for (size_t at = 4; at + 2 <= size; at += 2) {
        uint16_t uid;
        memcpy(&uid, body + at, 2);
        if (uid < stream->listed)
            stream->selected[uid] = true;
    }
    stream->period = INT64_C(1000) * period;
    stream->sample_at = 0;
    size_t echo = ls_open_packet(&sender->out, PERIODIC_SELECTION);
    add32(&sender->out, period);
    for (uint16_t uid = 0; uid < stream->listed; uid++)
        ls_add(&sender->out, &uid, stream->selected[uid] ? 2 : 0);
    ls_close_packet(&sender->out, echo);
}

/* A total that fell has been reset. What does not fit one sample is left for the next. */
static uint32_t sample(Counter *counter)
{
    int64_t value = PEEK(counter->value);
    if (value < 0)
        value = 0;
    if (!counter->is_level && counter->reported > value)
        counter->reported = value;
    value -= counter->reported;
    value = value > UINT32_MAX ? UINT32_MAX : value;
    counter->reported += counter->is_level ? 0 : value;
    return (uint32_t)value;
}

/* Says whether a delta has more to give. */
static bool add_capture(Sender *sender)
{
    bool has_more = false;
    size_t body = ls_open_packet(&sender->out, PERIODIC_CAPTURE);
    add64(&sender->out, (uint64_t)now());
    for (uint16_t uid = 0; uid < sender->stream.listed; uid++) {
        if (sender->stream.selected[uid]) {
            Counter *counter = sender->client->counters[uid];
            uint32_t value = sample(counter);
            ls_add(&sender->out, &uid, 2);
            add32(&sender->out, value);
            has_more |= value == UINT32_MAX && !counter->is_level;
        }
    }
    ls_close_packet(&sender->out, body);
    return has_more;
}

void ls_sample_counters(Sender *sender, bool is_last)
{
    struct Stream *stream = &sender->stream;
    if (stream->listed < sender->client->counter_count)
        ls_list_counters(sender);
    /* A short program may end before layerscope's collector has made its selection. */
    bool is_unasked = is_last && stream->takes_attributes;
    if (is_unasked)
        memset(stream->selected, true, stream->listed);
    if (!(stream->period || is_unasked) || !memchr(stream->selected, true, stream->listed))
        return;
    int64_t time = now();
    if (is_last) {
        for (int left = MOST_LAST_SAMPLES; left && add_capture(sender); left--) {
        }
    } else if (time >= stream->sample_at) {
        add_capture(sender);
        stream->sample_at = stream->period + (time < stream->sample_at + stream->period ? stream->sample_at : time);
    }
}
