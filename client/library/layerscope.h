/* layerscope's client for C and C++. Compile and link with the flags that `layerscope sdk` prints.
 *
 * Every call may be made on any thread, but not in a signal handler. Each accepts a null handle, and does nothing with
 * it. Texts are UTF-8, and are copied. With LAYERSCOPE_DISABLE defined, the calls compile to nothing.
 */
#ifndef LAYERSCOPE_H
#define LAYERSCOPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LAYERSCOPE_VERSION "0.1.0"

#ifdef LAYERSCOPE_DISABLE
#undef LAYERSCOPE_API
#define LAYERSCOPE_API static inline __attribute__((always_inline, unused))
#define LAYERSCOPE_OR(...) { __VA_ARGS__; }
#else
#ifndef LAYERSCOPE_API
#define LAYERSCOPE_API __attribute__((visibility("default")))
#endif
#define LAYERSCOPE_OR(...) ;
#endif
#define LAYERSCOPE_OR_NOTHING LAYERSCOPE_OR()
#define LAYERSCOPE_OR_NULL LAYERSCOPE_OR(return NULL)
#define LAYERSCOPE_OR_NO_SPAN LAYERSCOPE_OR(layerscope_span none = {NULL, 0, 0}; return none)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#ifdef __cplusplus
extern "C" {
#endif

/* These handles stay valid until the process ends. Once their client is closed, they do nothing. */
typedef struct layerscope_client layerscope_client;
typedef struct layerscope_network layerscope_network;
typedef struct layerscope_layer layerscope_layer;
typedef struct layerscope_counter layerscope_counter;

/* Copy it freely, and end it once. Its fields are private. All zeros is the null span. */
typedef struct {
    struct layerscope_thread *thread;
    uint64_t id, root;
} layerscope_span;

/* Counts of spans. Once the client is closed, the last three add up to the first. */
typedef struct {
    uint64_t recorded, sent, unconfirmed, dropped;
} layerscope_counts;

typedef enum { LAYERSCOPE_DELTA, LAYERSCOPE_LEVEL } layerscope_counter_kind;

/* The client */

/* Returns at once. `address` is HOST:PORT, file:PATH or armnn, or NULL for LAYERSCOPE_ADDRESS and then 127.0.0.1:7317.
 * It gives NULL if the address is bad, or if LAYERSCOPE_DISABLE=1 is in the environment. */
LAYERSCOPE_API layerscope_client *layerscope_connect(const char *address) LAYERSCOPE_OR_NULL

/* Waits until the spans so far have been sent, and says whether that happened in time. */
LAYERSCOPE_API bool layerscope_flush(layerscope_client *client, double seconds) LAYERSCOPE_OR(return true)

LAYERSCOPE_API layerscope_counts layerscope_stats(layerscope_client *client)
    LAYERSCOPE_OR(layerscope_counts none = {0, 0, 0, 0}; return none)

/* Sends what is left, for 5 seconds at most. A normal exit does this too. */
LAYERSCOPE_API void layerscope_close(layerscope_client *client) LAYERSCOPE_OR_NOTHING

/* Networks and layers. Any text may be NULL, and a negative number is unknown. */

LAYERSCOPE_API layerscope_network *layerscope_network_new(layerscope_client *client, const char *name)
    LAYERSCOPE_OR_NULL

/* What runs it, and how many threads share the work of one operator. */
LAYERSCOPE_API void layerscope_network_runtime(layerscope_network *network, const char *name, const char *version,
                                               int threads) LAYERSCOPE_OR_NOTHING

/* A line for its report. */
LAYERSCOPE_API void layerscope_network_note(layerscope_network *network, const char *text) LAYERSCOPE_OR_NOTHING

LAYERSCOPE_API layerscope_layer *layerscope_layer_new(layerscope_network *network, const char *name, const char *op,
                                                      const char *backend) LAYERSCOPE_OR_NULL

LAYERSCOPE_API void layerscope_layer_input(layerscope_layer *layer, layerscope_layer *input) LAYERSCOPE_OR_NOTHING
LAYERSCOPE_API void layerscope_layer_shapes(layerscope_layer *layer, const char *shapes) LAYERSCOPE_OR_NOTHING

/* Its place in the report's tree, if its name is not a path such as "blk.3.ffn_up". */
LAYERSCOPE_API void layerscope_layer_path(layerscope_layer *layer, const char *path) LAYERSCOPE_OR_NOTHING

/* Of one run. A run that differs says so in its attributes "flops" and "bytes". `dtype` is a name such as "float32". */
LAYERSCOPE_API void layerscope_layer_cost(layerscope_layer *layer, int64_t flops, int64_t bytes, const char *dtype)
    LAYERSCOPE_OR_NOTHING

LAYERSCOPE_API void layerscope_layer_weights(layerscope_layer *layer, int64_t parameters, int64_t bytes)
    LAYERSCOPE_OR_NOTHING

/* Spans. The parent of each is the innermost one that is open on its thread. */

LAYERSCOPE_API layerscope_span layerscope_inference_begin(layerscope_network *network) LAYERSCOPE_OR_NO_SPAN
LAYERSCOPE_API layerscope_span layerscope_load_begin(layerscope_network *network) LAYERSCOPE_OR_NO_SPAN
LAYERSCOPE_API layerscope_span layerscope_layer_begin(layerscope_layer *layer) LAYERSCOPE_OR_NO_SPAN
LAYERSCOPE_API layerscope_span layerscope_span_begin(layerscope_client *client, const char *name) LAYERSCOPE_OR_NO_SPAN

/* For a pool's worker, whose `parent` is open on another thread. */
LAYERSCOPE_API layerscope_span layerscope_layer_begin_in(layerscope_layer *layer, layerscope_span parent)
    LAYERSCOPE_OR_NO_SPAN

LAYERSCOPE_API void layerscope_end(layerscope_span span) LAYERSCOPE_OR_NOTHING

/* Attributes of a span that is open. A key is cut to 64 characters, and a text to 256. */

LAYERSCOPE_API void layerscope_set_text(layerscope_span span, const char *key, const char *value) LAYERSCOPE_OR_NOTHING
LAYERSCOPE_API void layerscope_set_int(layerscope_span span, const char *key, int64_t value) LAYERSCOPE_OR_NOTHING
LAYERSCOPE_API void layerscope_set_float(layerscope_span span, const char *key, double value) LAYERSCOPE_OR_NOTHING
LAYERSCOPE_API void layerscope_set_bool(layerscope_span span, const char *key, bool value) LAYERSCOPE_OR_NOTHING

/* Counters. They count whole steps, each of which is `step` units. */

LAYERSCOPE_API layerscope_counter *layerscope_counter_new(layerscope_client *client, const char *name,
                                                          layerscope_counter_kind kind, const char *unit, double step)
    LAYERSCOPE_OR_NULL

LAYERSCOPE_API void layerscope_counter_add(layerscope_counter *counter, int64_t steps) LAYERSCOPE_OR_NOTHING
LAYERSCOPE_API void layerscope_counter_set(layerscope_counter *counter, int64_t steps) LAYERSCOPE_OR_NOTHING

#ifdef __cplusplus
}

namespace layerscope {

/* A span that ends with its scope. It has a name of its own when switched off, so that a program may mix the two. */
#ifdef LAYERSCOPE_DISABLE
inline namespace disabled {
#endif
class Scope {
public:
    explicit Scope(layerscope_network *network) noexcept : span_(layerscope_inference_begin(network)) {}
    explicit Scope(layerscope_layer *layer) noexcept : span_(layerscope_layer_begin(layer)) {}
    explicit Scope(layerscope_span begun) noexcept : span_(begun) {}
    Scope(layerscope_layer *layer, layerscope_span parent) noexcept : span_(layerscope_layer_begin_in(layer, parent)) {}
    Scope(layerscope_client *client, const char *name) noexcept : span_(layerscope_span_begin(client, name)) {}
    Scope(Scope &&other) noexcept : span_(other.span_) { other.span_ = layerscope_span(); }
    Scope &operator=(const Scope &) = delete;
    ~Scope() { layerscope_end(span_); }

    operator layerscope_span() const noexcept { return span_; }

private:
    layerscope_span span_;
};
#ifdef LAYERSCOPE_DISABLE
}
#endif

}
#endif
#pragma GCC diagnostic pop

#endif
