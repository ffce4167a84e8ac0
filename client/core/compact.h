/* Writes starts and ends as compact packets, as compact.py does. It is part of encoder.c, to be inlined. */

enum { OWN_GUID = 4, OWN_THREAD = 8, OWN_HEAD = 16, FAILED = 16, OWN_TASK = 32, ON_DEVICE = 64 };
/* With its two counts, a packet this full has room for any one more step and its time. */
enum { FULL = PACKET_SIZE - HEADER_SIZE - 8 - 64, MOST_NESTED = 64 };

typedef struct {
    uint64_t open[MOST_NESTED];
    char steps[PACKET_SIZE], times[PACKET_SIZE];
} CompactRoom;

/* The packet that is being filled. It is apart from its room, so that it can stay in registers. */
typedef struct {
    size_t steps_size, times_size;
    uint32_t ended, thread;
    uint64_t guid, subject, time, task;
    unsigned depth;
} Compact;

static inline char *put_varint(char *at, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *at++ = (char)(value | 0x80);
    *at = (char)value;
    return at + 1;
}

static inline char *put_change(char *at, uint64_t change) { return put_varint(at, change << 1 ^ -(change >> 63)); }

/* This and the next give false if there is no memory. */
static inline bool flush_compact(Compact *compact, const CompactRoom *room, Packets *packets)
{
    if (!compact->steps_size)
        return true;
    char *at = ls_reserve(packets, SPANS, 8 + compact->steps_size + compact->times_size);
    if (at) {
        at = put32(put32(at, compact->ended), (uint32_t)compact->steps_size);
        memcpy(at, room->steps, compact->steps_size);
        memcpy(at + compact->steps_size, room->times, compact->times_size);
        ls_commit(packets);
    }
    *compact = (Compact){0};
    return at;
}

static inline bool add_compact(Compact *compact, CompactRoom *room, Packets *packets, const Record *record)
{
    char *first = room->steps + compact->steps_size, *at = first + 1;
    uint64_t guid = record->guid, innermost = compact->depth ? room->open[compact->depth - 1] : 0;
    unsigned step = record->kind;
    if (guid != (step == END ? innermost : compact->guid + GUID_STRIDE)) {
        step |= OWN_GUID;
        at = put_change(at, guid - compact->guid);
    }
    if (record->thread != compact->thread) {
        step |= OWN_THREAD;
        at = put_varint(at, compact->thread = record->thread);
    }
    if (record->kind == END) {
        if (record->subject) {
            step |= FAILED;
            at = put_varint(at, record->subject);
        }
        compact->depth -= compact->depth && guid == innermost;
        compact->ended++;
    } else {
        uint64_t task = record->lane ? ls_known.lanes[record->lane - 1] : 0;
        if (record->head != innermost) {
            step |= OWN_HEAD;
            at = put_change(at, record->head ? record->head - guid : 0);
        }
        if (task != compact->task) {
            step |= OWN_TASK;
            at = put_varint(at, compact->task = task);
        }
        step |= record->device ? ON_DEVICE : 0;
        at = put_change(at, record->subject - compact->subject);
        compact->subject = record->subject;
        compact->guid = guid;
        if (compact->depth < MOST_NESTED)
            room->open[compact->depth++] = guid;
    }
    *first = (char)step;
    compact->steps_size = (size_t)(at - room->steps);
    at = put_change(room->times + compact->times_size, record->time - compact->time);
    compact->times_size = (size_t)(at - room->times);
    compact->time = record->time;
    return compact->steps_size + compact->times_size < FULL || flush_compact(compact, room, packets);
}
