/* Times the nodes of one graph, through the scheduler's callback, and gives each a layer that lasts. */
#include "preload.h"

/* A layer, under its name, operator and backend. Weights are in the same table, so that each is counted once. */
typedef struct Node {
    struct Node *next;
    layerscope_layer *layer;
    Cost cost;
    char key[];
} Node;

enum { LONGEST_PLACE = LONGEST_NAME + 64, MOST_PLACES = 128, NO_BLOCK = -1 };

typedef struct {
    Model *model;
    void *scheduler, *graph;
    int64_t attended;
    Observer own;
    bool own_wants;
    int next;      /* The index of the node after the one that was last asked about. */
    bool is_fused; /* That one is a norm, which runs with the product that follows it. */
    layerscope_span span;
    int block;
    unsigned place_count;
    uint64_t places[MOST_PLACES]; /* Hashes of the latest names given. */
} Walk;

/* Sets `is_new` if it had to be added. */
static Node *find_node(Model *model, const char *key, bool *is_new)
{
    size_t size = strlen(key);
    Node **bucket = &model->nodes[ls_static_guid(key, size) % NODE_BUCKETS], *node = *bucket;
    while (node && strcmp(node->key, key))
        node = node->next;
    if ((*is_new = !node) && (node = calloc(1, sizeof *node + size + 1))) {
        memcpy(node->key, key, size);
        node->next = *bucket;
        *bucket = node;
    }
    return node;
}

static bool claim(Walk *walk, const char *place)
{
    uint64_t hash = ls_static_guid(place, strlen(place));
    for (unsigned at = 0; at < walk->place_count && at < MOST_PLACES; at++)
        if (walk->places[at] == hash)
            return false;
    walk->places[walk->place_count++ % MOST_PLACES] = hash;
    return true;
}

/* Cuts off what follows the name proper, as in `Qcur-3` and `cache_k_l3 (view)`, and gives the block that it tells. */
static int split_name(char *name)
{
    name[strcspn(name, " ")] = 0;
    char *digits = strchr(name, 0);
    while (digits > name && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    ptrdiff_t before = digits - name;
    int cut = before > 1 && digits[-1] == '-' ? 1 : before > 2 && !strncmp(digits - 2, "_l", 2) ? 2 : 0;
    if (!cut || !*digits || strlen(digits) > 5)
        return NO_BLOCK;
    int block = atoi(digits);
    digits[-cut] = 0;
    return block;
}

/* A path such as `blk.3.ffn_up`, which is the same in each graph that has the node. */
static void find_place(Walk *walk, const Tensor *tensor, const char *op, char *place)
{
    char name[LONGEST_NAME], word[24] = "";
    snprintf(name, sizeof name, "%s", api.ggml_get_name(tensor));
    for (size_t at = 0; op[at] && at < sizeof word - 1; at++)
        word[at] = op[at] >= 'A' && op[at] <= 'Z' ? op[at] | 32 : op[at];
    int block = split_name(name);
    /* ggml numbers the nodes that have no name. They stay in the block that is under way. */
    bool is_nameless = !*name || !strncmp(name, "node_", 5) || !strncmp(name, "leaf_", 5);
    block = is_nameless ? walk->block : block;
    if (block != NO_BLOCK)
        walk->block = strcmp(name, "l_out") ? block : NO_BLOCK;
    int size = block == NO_BLOCK ? 0 : sprintf(place, "blk.%d.", block);
    size += sprintf(place + size, "%s", is_nameless ? word : name);
    if (claim(walk, place))
        return;
    size += is_nameless ? 0 : sprintf(place + size, "_%s", word);
    for (int count = 2; !claim(walk, place); count++)
        sprintf(place + size, "_%d", count);
}

static void declare_weights(Model *model, layerscope_layer *layer, const Tensor *tensor)
{
    int64_t parameters = 0, bytes = 0;
    for (int at = 0; at < MOST_SOURCES; at++) {
        const Tensor *source = tensor->src[at];
        const char *kind = source ? strrchr(source->name, '.') : NULL;
        if (!kind || !is_among(kind + 1, " weight bias "))
            continue;
        bool is_new;
        find_node(model, source->name, &is_new);
        parameters += is_new ? api.ggml_nelements(source) : 0;
        bytes += is_new ? size_of(source) : 0;
        char shapes[96];
        snprintf(shapes, sizeof shapes, "%s[%" PRId64 ", %" PRId64 "]", api.ggml_type_name(source->type), source->ne[1],
                 source->ne[0]);
        layerscope_layer_shapes(layer, at ? NULL : shapes);
    }
    layerscope_layer_weights(layer, parameters, bytes);
}

static void begin_node(Walk *walk, Tensor *tensor, const char *op)
{
    void *device = api.ggml_backend_sched_get_tensor_backend(walk->scheduler, tensor);
    const char *backend = device ? api.ggml_backend_name(device) : "";
    char place[LONGEST_PLACE], key[2 * LONGEST_PLACE];
    find_place(walk, tensor, op, place);
    /* BLAS takes a product over only in large batches, so the node has two layers. */
    strcat(place, strcmp(backend, "BLAS") ? "" : " (BLAS)");
    snprintf(key, sizeof key, "%s %s %s", place, op, backend);
    Cost cost = cost_of(tensor, op, backend, walk->attended);
    bool is_new;
    pthread_mutex_lock(&preload_lock);
    Node *node = find_node(walk->model, key, &is_new);
    if (node && is_new) {
        node->layer = layerscope_layer_new(walk->model->network, place, op, backend);
        /* A run cannot take back what its layer declares, so bytes that are not always known are left to each run. */
        node->cost = (Cost){cost.flops, strcmp(op, "MUL_MAT_ID") ? cost.bytes : -1, cost.dtype};
        layerscope_layer_cost(node->layer, node->cost.flops, node->cost.bytes, cost.dtype);
        if (is_readable(tensor))
            declare_weights(walk->model, node->layer, tensor);
    }
    pthread_mutex_unlock(&preload_lock);
    if (!node)
        return;
    walk->span = layerscope_layer_begin(node->layer);
    if (cost.flops != node->cost.flops && cost.flops >= 0)
        layerscope_set_int(walk->span, "flops", cost.flops);
    if (cost.bytes != node->cost.bytes && cost.bytes >= 0)
        layerscope_set_int(walk->span, "bytes", cost.bytes);
}

/* Backends run a norm and its weight's product as one kernel, unless the callback asks to see the first. */
static bool may_fuse(const Walk *walk, Tensor *norm)
{
    if (walk->next >= api.ggml_graph_n_nodes(walk->graph))
        return false;
    Tensor *after = api.ggml_graph_node(walk->graph, walk->next);
    return !strcmp(api.ggml_op_desc(after), "MUL") && (!is_readable(after) || after->src[0] == norm) &&
           api.ggml_backend_sched_get_tensor_backend(walk->scheduler, norm) ==
               api.ggml_backend_sched_get_tensor_backend(walk->scheduler, after);
}

/* The scheduler asks about each node in order until one is wanted, computes up to that one, and then calls again. */
static bool observe(Tensor *tensor, bool is_asking, void *data)
{
    Walk *walk = data;
    if (!is_asking) {
        layerscope_end(walk->span);
        walk->span = (layerscope_span){0};
        return !walk->own_wants || walk->own.function(tensor, false, walk->own.data);
    }
    walk->own_wants = walk->own.function && walk->own.function(tensor, true, walk->own.data);
    for (int count = api.ggml_graph_n_nodes(walk->graph); walk->next < count;)
        if (api.ggml_graph_node(walk->graph, walk->next++) == tensor)
            break;
    const char *op = walk->is_fused ? "RMS_NORM+MUL" : api.ggml_op_desc(tensor);
    walk->is_fused = !walk->own_wants && !strcmp(op, "RMS_NORM") && may_fuse(walk, tensor);
    if (walk->is_fused || is_among(op, " NONE VIEW RESHAPE PERMUTE TRANSPOSE "))
        return walk->own_wants;
    begin_node(walk, tensor, op);
    return true;
}

int compute_by_node(Model *model, void *scheduler, void *graph, Observer own, int64_t attended)
{
    Walk walk = {
        .model = model, .scheduler = scheduler, .graph = graph, .attended = attended, .own = own, .block = NO_BLOCK};
    api.ggml_backend_sched_set_eval_callback(scheduler, observe, &walk);
    int status = api.ggml_backend_sched_graph_compute_async(scheduler, graph);
    api.ggml_backend_sched_set_eval_callback(scheduler, own.function, own.data);
    layerscope_end(walk.span); /* That of a node which failed. */
    return status;
}
