/* Turns queued records into packets. A test holds its bytes to the schemas. */
#include "core.h"

#include "compact.h"

static inline bool write_start(Packets *packets, const Record *record)
{
    uint64_t guid = record->guid;
    size_t links = 2u + !!record->head + !!record->lane + !!record->device;
    char *at = ls_reserve(packets, TIMELINE, ENTITY_SIZE + links * LINK_SIZE + MARK_SIZE);
    if (!at)
        return false;
    at = put_typed(at, guid, ls_known.types[record->kind]);
    if (record->head)
        at = put_link(at, RETENTION, guid + 2, record->head, guid, ls_known.child);
    at = put_link(at, RETENTION, guid + 3, record->subject, guid, ls_known.execution_of);
    if (record->lane)
        at = put_link(at, LABEL_LINK, guid + 4, guid, ls_known.lanes[record->lane - 1], ls_known.task);
    if (record->device)
        at = put_link(at, LABEL_LINK, guid + 5, guid, ls_known.device_time, ls_known.device_time);
    put_mark(at, record, guid + 6, ls_known.start);
    return true;
}

static inline bool write_end(Packets *packets, const Record *record)
{
    char *at = ls_reserve(packets, TIMELINE, (record->subject ? LINK_SIZE : 0) + MARK_SIZE);
    if (!at)
        return false;
    if (record->subject)
        at = put_link(at, LABEL_LINK, record->guid + 8, record->guid, record->subject, ls_known.failed);
    put_mark(at, record, record->guid + 9, ls_known.end);
    return true;
}

/* In a packet of its own, as Arm NN has it. */
static bool write_workload(const Encoding *encoding, Packets *packets, const Record *record)
{
    size_t size = 0;
    const char *label = record->head ? encoding->find_label(encoding->labels, record->head, &size) : NULL;
    if (record->head && !label)
        return false;
    ls_commit(packets);
    char *at = ls_reserve(packets, TIMELINE, ENTITY_SIZE + 2 * LINK_SIZE + (label ? size + LINK_SIZE : 0));
    if (!at)
        return false;
    at = put_typed(at, record->guid, ls_known.workload);
    if (label) {
        memcpy(at, label, size);
        at = put_link(at + size, LABEL_LINK, record->guid + 2, record->guid, record->head, ls_known.backend);
    }
    put_link(at, RETENTION, record->guid + 3, record->subject, record->guid, ls_known.child);
    ls_commit(packets);
    return true;
}

static bool write_attribute(const Encoding *encoding, Packets *packets, const Piece *last, char *text, size_t size)
{
    if (last->letter == 'f' && size >= sizeof(double)) {
        double number;
        memcpy(&number, text + (size -= sizeof number), sizeof number);
        char *end = encoding->spell(text + size, number);
        if (!end)
            return false;
        size = (size_t)(end - text);
    }
    char head[24] = {last->letter};
    size_t head_size = (size_t)(put_decimal(head + 2, last->guid) + 1 - head);
    char *at = ls_reserve(packets, ATTRIBUTES, head_size + size + 1);
    if (at) {
        text[size] = 0;
        memcpy((char *)memcpy(at, head, head_size) + head_size, text, size + 1);
    }
    return at;
}

static Outcome write_attributes(const Encoding *encoding, Packets *packets, const char *records, size_t count)
{
    char text[MAX_TEXT + PIECE_TEXT + LONGEST_FLOAT];
    size_t held = 0;
    for (const char *at = records; at < records + count * sizeof(Piece); at += sizeof(Piece)) {
        if (at[offsetof(Piece, kind)] != ATTRIBUTE)
            continue;
        Piece piece;
        memcpy(&piece, at, sizeof piece);
        if (piece.root < encoding->floor)
            continue;
        memcpy(text + held, piece.text, PIECE_TEXT);
        if (piece.length > PIECE_TEXT || (held += piece.length) > MAX_TEXT)
            return BAD_RECORD;
        if (!piece.more && piece.letter && !write_attribute(encoding, packets, &piece, text, held))
            return NOT_WRITTEN;
        held *= piece.more;
    }
    return ENCODED;
}

Outcome ls_encode(Encoding *encoding, Packets *packets, const void *records, size_t count)
{
    Outcome outcome = encoding->with_attributes ? write_attributes(encoding, packets, records, count) : ENCODED;
    Encoding own = *encoding; /* which no byte that is written can change */
    Compact compact = {0};
    CompactRoom room;
    bool written = true;
    for (size_t at = 0; written && outcome == ENCODED && at < count; at++) {
        Record record;
        memcpy(&record, (const char *)records + at * sizeof record, sizeof record);
        if (record.guid > own.highest)
            own.highest = record.guid;
        if (record.root < own.floor || record.kind == ATTRIBUTE) {
            own.left_out += record.kind == END;
        } else if (record.kind == WORKLOAD) {
            written = flush_compact(&compact, &room, packets) && write_workload(encoding, packets, &record);
        } else if (record.kind > END || (record.kind != END && record.lane > LANES)) {
            outcome = BAD_RECORD;
        } else {
            own.ended += record.kind == END;
            if (record.head < own.floor || record.head == record.guid)
                record.head = 0;
            written = own.compact          ? add_compact(&compact, &room, packets, &record)
                      : record.kind == END ? write_end(packets, &record)
                                           : write_start(packets, &record);
        }
    }
    written = written && flush_compact(&compact, &room, packets);
    ls_commit(packets);
    *encoding = own;
    return written ? outcome : NOT_WRITTEN;
}
