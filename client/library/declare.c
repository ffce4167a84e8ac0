/* Networks, layers and span names. Each is written at once as messages, which every stream is sent. */
#include "library.h"

#include <sys/syscall.h>
#include <sys/utsname.h>

/* These keep within a collector's limits, since a label and its link take at least 60 bytes. */
enum { LONGEST_TEXT = 4096, MOST_DECLARED = 100000, MOST_DESCRIBED = 12000000, MOST_NAME_BYTES = 2000000 };

static uint64_t guid_of(const char *label) { return ls_static_guid(label, strlen(label)); }
static uint64_t new_guids(Client *client, unsigned count) { return atomic_fetch_add(&client->guid, count); }

static void add_link(Client *client, Packets *out, uint32_t kind, uint64_t head, uint64_t tail, const char *attribute)
{
    char *at = ls_reserve(out, TIMELINE, LINK_SIZE);
    if (at)
        put_link(at, kind, new_guids(client, 1), head, tail, guid_of(attribute));
}

static uint64_t add_entity(Client *client, const char *type)
{
    uint64_t guid = new_guids(client, 2);
    char *at = ls_reserve(&client->description, TIMELINE, ENTITY_SIZE + LINK_SIZE);
    if (at)
        put_typed(at, guid, guid_of(type));
    return guid;
}

static void add_tag(Client *client, Packets *out, uint64_t entity, const char *text, const char *attribute)
{
    char *escaped = ls_escape(text, LONGEST_TEXT, AS_TEXT);
    if (escaped && *escaped)
        add_link(client, out, LABEL_LINK, entity, ls_add_label(out, escaped), attribute);
    free(escaped);
}

/* Takes the lock, if there is room for one more declaration. */
static bool begin_declaring(Client *client)
{
    pthread_mutex_lock(&ls_lock);
    bool is_open = !client->deadline;
    if (is_open && client->declared < MOST_DECLARED && client->description.size < MOST_DESCRIBED)
        return true;
    if (is_open && client->networks && client->declared != SIZE_MAX) {
        const char *note = "The client reached its limit on declarations, so later networks and layers are missing.";
        add_tag(client, &client->description, client->networks->guid, note, "note");
        client->declared = SIZE_MAX;
    }
    pthread_mutex_unlock(&ls_lock);
    if (is_open)
        ls_warn(client, TOO_MUCH, "%d MB of networks and layers is the limit, so later ones are not recorded",
                MOST_DESCRIBED / 1000000);
    return false;
}

static void tag(Client *client, uint64_t entity, const char *text, const char *attribute)
{
    if (begin_declaring(client)) {
        add_tag(client, &client->description, entity, text, attribute);
        pthread_mutex_unlock(&ls_lock);
    }
}

/* A JSON object, which has room for three members. All zeros is an empty one. */
typedef struct {
    char text[2048];
    int size;
} Facts;

static void add_fact(Facts *facts, const char *key, const char *quote, const char *value)
{
    char *at = facts->text + facts->size;
    facts->size += sprintf(at, "%c\"%s\":%s%s%s}", facts->size ? ',' : '{', key, quote, value, quote) - 1;
}

static void add_count(Facts *facts, const char *key, int64_t count)
{
    char digits[21] = "";
    put_decimal(digits, (uint64_t)count);
    if (count >= 0)
        add_fact(facts, key, "", digits);
}

static void add_word(Facts *facts, const char *key, const char *text)
{
    char *escaped = ls_escape(text, 100, AS_JSON);
    if (escaped && *escaped)
        add_fact(facts, key, "\"", escaped);
    free(escaped);
}

layerscope_network *layerscope_network_new(Client *client, const char *name)
{
    if (!client || !begin_declaring(client))
        return NULL;
    layerscope_network *network = malloc(sizeof *network);
    if (network) {
        *network = (layerscope_network){client, add_entity(client, "network"), client->networks};
        client->networks = network;
        client->declared++;
        Record start = {.guid = network->guid, .time = (uint64_t)now(), .thread = (uint32_t)syscall(SYS_gettid)};
        char *at = ls_reserve(&client->description, TIMELINE, MARK_SIZE);
        if (at)
            put_mark(at, &start, new_guids(client, 2), ls_known.start);
        add_tag(client, &client->description, network->guid, name, "name");
    }
    pthread_mutex_unlock(&ls_lock);
    return network;
}

void layerscope_network_runtime(layerscope_network *network, const char *name, const char *version, int threads)
{
    if (!network)
        return;
    Facts facts = {0};
    add_word(&facts, "runtime", name);
    add_word(&facts, "runtime_version", version);
    add_count(&facts, "threads", threads ? threads : -1);
    tag(network->client, network->guid, facts.text, "facts");
}

void layerscope_network_note(layerscope_network *network, const char *text)
{
    if (network)
        tag(network->client, network->guid, text, "note");
}

layerscope_layer *layerscope_layer_new(layerscope_network *network, const char *name, const char *op,
                                       const char *backend)
{
    if (!network || !begin_declaring(network->client))
        return NULL;
    Client *client = network->client;
    Packets *out = &client->description;
    layerscope_layer *layer = malloc(sizeof *layer);
    if (layer) {
        *layer = (layerscope_layer){.client = client, .guid = add_entity(client, "layer"), .next = client->layers};
        client->layers = layer;
        client->declared++;
        add_tag(client, out, layer->guid, name && *name ? name : "<Unnamed>", "name");
        add_link(client, out, RETENTION, network->guid, layer->guid, "child");
        add_tag(client, out, layer->guid, op, "operator");
        layer->workload = add_entity(client, "workload");
        add_tag(client, out, layer->workload, backend, "backendId");
        add_link(client, out, RETENTION, layer->guid, layer->workload, "child");
    }
    pthread_mutex_unlock(&ls_lock);
    return layer;
}

void layerscope_layer_input(layerscope_layer *layer, layerscope_layer *input)
{
    if (layer && input && layer->client == input->client && begin_declaring(layer->client)) {
        add_link(layer->client, &layer->client->description, RETENTION, input->guid, layer->guid, "connection");
        pthread_mutex_unlock(&ls_lock);
    }
}

void layerscope_layer_shapes(layerscope_layer *layer, const char *shapes)
{
    if (layer)
        tag(layer->client, layer->guid, shapes, "shapes");
}

void layerscope_layer_path(layerscope_layer *layer, const char *path)
{
    if (layer)
        tag(layer->client, layer->guid, path, "path");
}

void layerscope_layer_cost(layerscope_layer *layer, int64_t flops, int64_t bytes, const char *dtype)
{
    if (!layer)
        return;
    Facts facts = {0};
    add_count(&facts, "flops", flops);
    add_count(&facts, "bytes", bytes);
    add_word(&facts, "dtype", dtype);
    tag(layer->client, layer->guid, facts.text, "facts");
}

void layerscope_layer_weights(layerscope_layer *layer, int64_t parameters, int64_t bytes)
{
    if (!layer)
        return;
    Facts facts = {0};
    add_count(&facts, "parameters", parameters);
    add_count(&facts, "weight_bytes", bytes);
    tag(layer->client, layer->guid, facts.text, "facts");
}

/* The name, or else NULL and the place for it. This takes no lock. */
static Name *find_name(Client *client, const char *text, size_t size, size_t *place)
{
    for (size_t at = (size_t)ls_static_guid(text, size);; at++) {
        Name *name = atomic_load_explicit(&client->names[ *place = at % (2 * MOST_NAMES)], memory_order_acquire);
        if (!name || (!strncmp(name->text, text, size) && !name->text[size]))
            return name;
    }
}

static Name *add_name(Client *client, const char *text, size_t size)
{
    Name *name = client->deadline ? NULL : calloc(1, sizeof(Name) + size + 1);
    if (name) {
        memcpy(name->text, text, size);
        name->workload = add_entity(client, "workload");
        add_tag(client, &client->description, name->workload, name->text, "name");
        client->name_count++;
        client->name_bytes += size;
    }
    return name;
}

const Name *ls_name(Client *client, const char *text)
{
    static const char too_many[] = "<Too many names>";
    text = text && *text ? text : "<Unnamed>";
    size_t size = strnlen(text, LONGEST_TEXT), place;
    Name *name = find_name(client, text, size, &place);
    if (name)
        return name;
    pthread_mutex_lock(&ls_lock);
    name = find_name(client, text, size, &place);
    if (!name && client->name_count < MOST_NAMES && client->name_bytes < MOST_NAME_BYTES)
        client->names[place] = name = add_name(client, text, size);
    else if (!name && !(name = client->overflow))
        client->overflow = name = add_name(client, too_many, sizeof too_many - 1);
    pthread_mutex_unlock(&ls_lock);
    return name;
}

/* These are not in the description, since a forked child has its own process id. */
static void add_whereabouts(Client *client, Packets *out, const layerscope_network *network)
{
    char pid[21] = "";
    put_decimal(pid, (uint64_t)getpid());
    add_tag(client, out, network->guid, pid, "processId");
    Facts facts = {0};
    struct utsname system;
    add_word(&facts, "host", uname(&system) ? NULL : system.nodename);
    add_tag(client, out, network->guid, facts.text, "facts");
}

void ls_describe(Sender *sender)
{
    Client *client = sender->client;
    Packets *description = &client->description;
    struct Stream *stream = &sender->stream;
    pthread_mutex_lock(&ls_lock);
    ls_commit(description);
    if (stream->described < description->size)
        ls_add(&sender->out, description->data + stream->described, description->size - stream->described);
    stream->described = description->size;
    layerscope_network *newest = client->networks;
    pthread_mutex_unlock(&ls_lock);
    for (const layerscope_network *network = newest; network != stream->newest_network; network = network->next)
        add_whereabouts(client, &sender->out, network);
    stream->newest_network = newest;
    ls_commit(&sender->out);
}
