/* Buffers, texts, and the packets that open every stream. */
#include "library.h"

#include <math.h>

static bool enlarge(Packets *buffer, size_t capacity)
{
    capacity += capacity / 2;
    char *data = has_failed(buffer) ? NULL : realloc(buffer->data, capacity);
    if (data)
        buffer->data = data;
    else
        buffer->owner = buffer;
    buffer->capacity = data ? capacity : 0;
    return data;
}

Packets ls_buffer(void) { return (Packets){.enlarge = enlarge}; }

void ls_add(Packets *buffer, const void *data, size_t size)
{
    if (size && (buffer->size + size <= buffer->capacity || enlarge(buffer, buffer->size + size))) {
        memcpy(buffer->data + buffer->size, data, size);
        buffer->size += size;
    }
}

void ls_patch(Packets *buffer, size_t at, size_t value)
{
    if (!has_failed(buffer))
        put32(buffer->data + at, (uint32_t)value);
}

size_t ls_open_packet(Packets *buffer, uint32_t type)
{
    ls_commit(buffer);
    add64(buffer, type);
    return buffer->size;
}

void ls_close_packet(Packets *buffer, size_t body) { ls_patch(buffer, body - 4, buffer->size - body); }

void ls_add_text(Packets *buffer, const char *text, size_t size)
{
    add32(buffer, (uint32_t)size);
    ls_add(buffer, text, size);
}

void ls_add_string(Packets *buffer, const char *text)
{
    size_t size = strlen(text) + 1;
    ls_add_text(buffer, text, size);
    ls_add(buffer, "\0\0\0", -size & 3);
}

enum { REPLACEMENT = 0xFFFD };

/* Moves past one character. A byte that starts none counts as the replacement character. */
static uint32_t next_character(const char **text)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const unsigned char *at = (const unsigned char *)(*text)++;
    if (*at < 0x80)
        return *at;
    int more = (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
    uint32_t code = *at & 0x3Fu >> more;
    for (int place = 1; place <= more; place++) {
        if ((at[place] & 0xC0) != 0x80)
            return REPLACEMENT;
        code = code << 6 | (at[place] & 0x3F);
    }
    if (!more || *at > 0xF4 || code < least[more] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
        return REPLACEMENT;
    *text += more;
    return code;
}

char *ls_put_utf8(char *at, const char *text, size_t most)
{
    for (; *text && most; most--) {
        const char *from = text;
        if (next_character(&text) == REPLACEMENT)
            at = mempcpy(at, "\xEF\xBF\xBD", 3);
        else
            while (from < text)
                *at++ = *from++;
    }
    return at;
}

static bool is_in(uint32_t code, const char *set) { return code && code < 0x80 && strchr(set, (int)code); }

/* As in labels.py. JSON is left in UTF-8, as it becomes a label in its turn. */
char *ls_escape(const char *text, size_t most, Escaping escaping)
{
    text = text ? text : "";
    char *escaped = malloc(10 * strnlen(text, most) + 1), *at = escaped;
    for (; escaped && *text && most; most--) {
        const char *from = text;
        uint32_t code = next_character(&text);
        bool is_word = (code | 32) - 'a' < 26 || code - '0' < 10 || code == '_';
        bool imitates_name = code == '_' && *text == 'U' && is_in((unsigned char)text[1], "0123456789abcdef");
        if (escaping == AS_TEXT && (code >= 0x80 || (code == '\\' && !strncmp(text, "u{", 2))))
            at += sprintf(at, "\\u{%" PRIx32 "}", code);
        else if (escaping == AS_NAME && (!is_word || imitates_name))
            at += sprintf(at, "_U%" PRIx32 "_", code);
        else if (escaping == AS_JSON && (code < ' ' || is_in(code, "\"\\")))
            at += sprintf(at, "\\u%04" PRIx32, code);
        else
            at = ls_put_utf8(at, from, 1);
    }
    if (escaped)
        *at = 0;
    return escaped;
}

/* With the fewest digits that give the number back. The sender's thread is in the C locale. */
char *ls_spell(char *at, double number)
{
    if (isnan(number))
        return mempcpy(at, "nan", 3);
    int size = 0;
    for (int digits = 15; digits <= 17 && (!size || strtod(at, NULL) != number); digits++)
        size = snprintf(at, LONGEST_FLOAT, "%.*g", digits, number);
    return strpbrk(at, ".ei") ? at + size : mempcpy(at + size, ".0", 2);
}

void ls_add_metadata(Packets *out, bool offers_compact)
{
    enum { MAGIC = 0x45495434, VERSION = 1 << 22 };
    static const uint32_t types[] = {
        METADATA,
        ACK,
        COUNTER_DIRECTORY,
        REQUEST_DIRECTORY,
        PERIODIC_SELECTION,
        PER_JOB_SELECTION,
        ACTIVATE,
        DEACTIVATE,
        PERIODIC_CAPTURE,
        0x0C080000,
        0x0C090000,
        TIMELINE_DIRECTORY,
        TIMELINE,
        LINK(ACCEPT),
        SPANS,
    };
    char *process = ls_escape(program_invocation_short_name, 255, AS_TEXT);
    const char *texts[] = {"layerscope", "", "layerscope " LAYERSCOPE_VERSION, process ? process : ""};
    uint32_t fixed[10] = {MAGIC, VERSION, PACKET_SIZE, (uint32_t)getpid(), sizeof fixed};
    for (int at = 0; at < 4; at++)
        fixed[5 + at] = fixed[4 + at] + (uint32_t)strlen(texts[at]) + 1;
    size_t body = ls_open_packet(out, METADATA);
    ls_add(out, fixed, sizeof fixed);
    for (int at = 0; at < 4; at++)
        ls_add(out, texts[at], strlen(texts[at]) + 1);
    uint32_t count = (uint32_t)(sizeof types / sizeof *types) - !offers_compact;
    add32(out, count << 16);
    for (uint32_t at = 0; at < count; at++)
        add64(out, types[at] | (uint64_t)VERSION << 32);
    ls_close_packet(out, body);
    free(process);
}

void ls_add_timeline_directory(Packets *out)
{
    static const char *const declarations[][4] = {
        {"declareLabel", "declare label", "ps", "guid,value"},
        {"declareEntity", "declare entity", "p", "guid"},
        {"declareEventClass", "declare event class", "pp", "guid,nameGuid"},
        {"declareRelationship", "declare relationship", "Ipppp",
         "relationshipType,relationshipGuid,headGuid,tailGuid,attributeGuid"},
        {"declareEvent", "declare event", "@tp", "timestamp,threadId,eventGuid"},
    };
    size_t body = ls_open_packet(out, TIMELINE_DIRECTORY);
    ls_add(out, "\4\10\4", 3); /* The stream's version, and the sizes of a GUID and a thread id. */
    add32(out, 5);
    for (uint32_t id = 0; id < 5; id++) {
        add32(out, id);
        for (int field = 0; field < 4; field++)
            ls_add_string(out, declarations[id][field]);
    }
    out->size -= has_failed(out) ? 0 : 4; /* As Arm NN does. */
    ls_close_packet(out, body);
}

uint64_t ls_add_label(Packets *out, const char *text)
{
    size_t size = strlen(text), padded = (size + 4) & ~(size_t)3;
    uint64_t guid = ls_static_guid(text, size);
    char *at = ls_reserve(out, TIMELINE, 16 + padded);
    if (at)
        strncpy(put32(put64(put32(at, LABEL_ID), guid), (uint32_t)size + 1), text, padded);
    return guid;
}

static void add_event_class(Packets *out, uint64_t guid, const char *name)
{
    uint64_t label = ls_add_label(out, name);
    char *at = ls_reserve(out, TIMELINE, 20);
    if (at)
        put64(put64(put32(at, EVENT_CLASS_ID), guid), label);
}

void ls_add_known_labels(Packets *out)
{
    static const char *const arms[] = {
        "name",  "type",     "index",   "backendId",  "child",     "execution_of",      "processId",
        "layer", "workload", "network", "connection", "inference", "workload_execution"};
    static const char *const ours[] = {"operator", "shapes", "network_load", "path", "facts", "note"};
    for (size_t at = 0; at < sizeof arms / sizeof *arms; at++)
        ls_add_label(out, arms[at]);
    add_event_class(out, ls_known.start, "start_of_life");
    add_event_class(out, ls_known.end, "end_of_life");
    ls_commit(out);
    for (size_t at = 0; at < sizeof ours / sizeof *ours; at++)
        ls_add_label(out, ours[at]);
    ls_commit(out);
}
