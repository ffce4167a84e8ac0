/* The library that `record --auto` preloads, to profile llama.cpp. It uses none of llama.cpp's headers, since one file
 * has to serve every build, and it does nothing until llama.cpp calls it.
 */
#ifndef LAYERSCOPE_PRELOAD_H
#define LAYERSCOPE_PRELOAD_H

#include "../library/library.h"

#pragma GCC visibility push(hidden)

/* ggml_tensor, as far as its name. Its fields are read only once `is_readable` has checked the layout. */
enum { MOST_SOURCES = 10, LONGEST_NAME = 64 };

typedef struct Tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16], flags;
    struct Tensor *src[MOST_SOURCES], *view_src;
    size_t view_offs;
    void *data;
    char name[LONGEST_NAME];
} Tensor;

/* llama_batch, which is passed by value. The spare words carry the larger one of another build through unchanged. */
typedef struct {
    int32_t count;
    void *tokens, *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *outputs;
    void *spare[9];
} Batch;

typedef bool (*Callback)(Tensor *node, bool is_asking, void *data);

/* What a build must export: the result, the name and the parameters of each function. */
#define NEEDED(F)                                                                                                      \
    F(int, ggml_backend_sched_graph_compute_async, void *, void *)                                                     \
    F(void, ggml_backend_sched_set_eval_callback, void *, Callback, void *)                                            \
    F(void, ggml_backend_sched_synchronize, void *)                                                                    \
    F(void *, ggml_backend_sched_get_tensor_backend, void *, Tensor *)                                                 \
    F(const char *, ggml_backend_name, void *)                                                                         \
    F(int, ggml_graph_n_nodes, void *)                                                                                 \
    F(Tensor *, ggml_graph_node, void *, int)                                                                          \
    F(const char *, ggml_get_name, const Tensor *)                                                                     \
    F(const char *, ggml_op_desc, const Tensor *)                                                                      \
    F(int64_t, ggml_nelements, const Tensor *)                                                                         \
    F(int64_t, ggml_nrows, const Tensor *)                                                                             \
    F(size_t, ggml_element_size, const Tensor *)                                                                       \
    F(size_t, ggml_type_size, int)                                                                                     \
    F(int64_t, ggml_blck_size, int)                                                                                    \
    F(const char *, ggml_type_name, int)                                                                               \
    F(void *, llama_get_model, void *)                                                                                 \
    F(void *, llama_get_memory, void *)                                                                                \
    F(int32_t, llama_memory_seq_pos_max, void *, int32_t)                                                              \
    F(int32_t, llama_model_desc, void *, char *, size_t)                                                               \
    F(int32_t, llama_model_meta_val_str, void *, const char *, char *, size_t)                                         \
    F(uint64_t, llama_model_n_params, void *)                                                                          \
    F(int32_t, llama_n_threads, void *)                                                                                \
    F(Batch, llama_batch_init, int32_t, int32_t, int32_t)                                                              \
    F(void, llama_batch_free, Batch)

typedef struct {
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    NEEDED(MEMBER)
#undef MEMBER
    const char *(*ggml_version)(void); /* NULL in older builds. */
    bool knows_batch;
} Api;

/* linking.c */

extern Api api;

/* The function that the code at some address would have reached without this library. */
typedef struct {
    void *caller, *function;
    const char *name;
    bool is_profiled; /* It belongs to the one llama.cpp that `api` has. */
} Target;

Target find_target(const char *name, void *caller);

/* requests.c */

typedef enum { NO_PHASE, ENCODE, PREFILL, DECODE } Phase;

typedef struct {
    Phase phase;
    int64_t tokens, sequences, context; /* The tokens are those of all sequences. An unknown context is -1. */
    int64_t request;                    /* From 1, or 0 if there is none. */
    int32_t sequence, outputs;          /* The only one, and how many tokens' results are wanted. Either may be -1. */
    bool is_mixed;                      /* Other sequences are under way too. */
} Work;

typedef struct History History;

History *history_of(void *context);
Work work_of(const History *history, void *context, const Batch *batch, bool is_encoding);

/* Once the batch has been evaluated. */
void remember(History *history, const Batch *batch, Work work);

/* nodes.c */

enum { PHASES = 4, SIZES = 32, NODE_BUCKETS = 4096 };

/* A model, at one thread count. */
typedef struct Model {
    struct Model *next;
    char name[256];
    uint64_t parameters;
    int threads;
    layerscope_network *network;
    _Atomic bool has_run, has_mixed, has_drafts;
    _Atomic unsigned evaluations[PHASES][SIZES];
    struct Node *nodes[NODE_BUCKETS]; /* Under `preload_lock`. */
} Model;

extern pthread_mutex_t preload_lock;

typedef struct {
    Callback function;
    void *data;
} Observer;

/* Computes the graph with a span for each node. `attended` is how many positions a token can see, or 0 if unknown. */
int compute_by_node(Model *model, void *scheduler, void *graph, Observer own, int64_t attended);

/* costs.c */

typedef struct {
    int64_t flops, bytes; /* Or -1. */
    const char *dtype;
} Cost;

bool is_readable(const Tensor *node);
int64_t size_of(const Tensor *tensor);
Cost cost_of(const Tensor *node, const char *op, const char *backend, int64_t attended);

/* Whether `word` is among the words of `list`, which starts and ends with a space. */
bool is_among(const char *word, const char *list);

#pragma GCC visibility pop

#endif
