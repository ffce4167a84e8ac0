/* The functions of llama.cpp and ggml that this library stands in for. Each evaluation becomes an inference. */
#include "preload.h"

#define HOOK __attribute__((visibility("default")))
#define TARGET() find_target(__func__, __builtin_return_address(0))

enum { USUAL_PERIOD = 32, MOST_SCHEDULERS = 256, FAILED = -1 };

pthread_mutex_t preload_lock = PTHREAD_MUTEX_INITIALIZER;
static layerscope_client *client;
static unsigned period = USUAL_PERIOD; /* Nodes are timed in one of this many evaluations. */
static Model *models;

/* The program's own callbacks, which cannot be read back from a scheduler. */
static struct {
    void *scheduler;
    Observer own;
} observers[MOST_SCHEDULERS];
static bool has_lost_observer;

typedef struct {
    Model *model;
    Work work;
    bool has_nodes, is_bare;
    void *scheduler;
    layerscope_span span;
} Evaluation;

static _Thread_local Evaluation current;

static void before_fork(void) { pthread_mutex_lock(&preload_lock); }
static void after_fork(void) { pthread_mutex_unlock(&preload_lock); }

static void start(void)
{
    const char *text = getenv("LAYERSCOPE_NODES_EVERY");
    if (text && *text && strlen(text) < 10 && !text[strspn(text, "0123456789")])
        period = (unsigned)atoi(text);
    else if (text && *text)
        ls_warn(NULL, ALWAYS, "LAYERSCOPE_NODES_EVERY is ignored: '%.40s' is not a whole number", text);
    client = layerscope_connect(NULL);
    /* After the library's own, so that the two locks are taken in their usual order. */
    pthread_atfork(before_fork, after_fork, after_fork);
}

static bool is_recording(Target target)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return target.is_profiled && !pthread_once(&once, start) && client;
}

static void declare(Model *model, bool is_bare)
{
    /* Such as those of `llama-bench -t 1,2`, which would look alike in a report. */
    const Model *namesake = model->next;
    while (namesake && (namesake->threads == model->threads || strcmp(namesake->name, model->name)))
        namesake = namesake->next;
    char name[sizeof model->name + 32];
    sprintf(name, namesake ? "%s, threads: %d" : "%s", model->name, model->threads);
    model->network = layerscope_network_new(client, name);
    char version[64] = "";
    if (api.ggml_version)
        snprintf(version, sizeof version, "ggml %s", api.ggml_version());
    layerscope_network_runtime(model->network, "llama.cpp", version, model->threads);
    char note[160];
    sprintf(note, "Nodes are timed in about 1 of %u evaluations of each size, so compare shares within a phase.",
            period);
    if (period != 1)
        layerscope_network_note(model->network, period ? note : "LAYERSCOPE_NODES_EVERY=0 left out the nodes.");
    if (is_bare)
        layerscope_network_note(model->network,
                                "The program does not link to llama_decode, so each graph is an inference, "
                                "its phase goes by its tokens, and its model and context are unknown.");
}

/* By its description, since addresses are reused. `context` may be NULL. */
static Model *model_of(void *context)
{
    char title[128] = "", kind[100] = "llama.cpp", name[sizeof models->name];
    void *weights = context ? api.llama_get_model(context) : NULL;
    if (weights) {
        api.llama_model_meta_val_str(weights, "general.name", title, sizeof title);
        api.llama_model_desc(weights, kind, sizeof kind);
    }
    snprintf(name, sizeof name, *title ? "%s (%s)" : "%s%s", title, kind);
    uint64_t parameters = weights ? api.llama_model_n_params(weights) : 0;
    int threads = context ? api.llama_n_threads(context) : 0;
    pthread_mutex_lock(&preload_lock);
    Model *model = models;
    while (model && (model->parameters != parameters || model->threads != threads || strcmp(model->name, name)))
        model = model->next;
    if (!model && (model = calloc(1, sizeof *model))) {
        strcpy(model->name, name);
        model->parameters = parameters;
        model->threads = threads;
        model->next = models;
        models = model;
        declare(model, !context);
    }
    pthread_mutex_unlock(&preload_lock);
    return model;
}

/* Each phase and size has its own count, so that a lone prompt has nodes. */
static bool is_sampled(Model *model, Work work)
{
    /* The first is a warm-up, or has the time of reading the weights. So it uses up no turn. */
    if (!atomic_exchange(&model->has_run, true))
        return period == 1 || (period && work.tokens > 2);
    int size = 31 - __builtin_clz((unsigned)work.tokens | 1);
    return period && model->evaluations[work.phase][size]++ % period == 0;
}

static void describe(layerscope_span span, Work work)
{
    static const char *const phases[] = {NULL, "encode", "prefill", "decode"};
    layerscope_set_text(span, "phase", phases[work.phase]);
    if (work.tokens % work.sequences)
        layerscope_set_float(span, "tokens", (double)work.tokens / (double)work.sequences);
    else if (work.tokens)
        layerscope_set_int(span, "tokens", work.tokens / work.sequences);
    if (work.request)
        layerscope_set_int(span, "request", work.request);
    if (work.context >= 0) {
        layerscope_set_int(span, "context", work.context);
        layerscope_set_int(span, "batch", work.sequences);
    }
}

static int end_evaluation(int status)
{
    /* A GPU may still be at work. The program would wait for it next, in order to read the result. */
    if (current.scheduler && !status)
        api.ggml_backend_sched_synchronize(current.scheduler);
    if (status)
        layerscope_set_int(current.span, "error", status);
    else
        describe(current.span, current.work);
    if (current.has_nodes)
        layerscope_set_bool(current.span, "timed_nodes", true);
    layerscope_end(current.span);
    current = (Evaluation){0};
    return status;
}

static void begin_evaluation(Model *model, Work work)
{
    /* An exception has ended the last. Catching it would take libgcc_s, of which a host may need a newer one. */
    if (current.model)
        end_evaluation(FAILED);
    current = (Evaluation){.model = model, .work = work, .has_nodes = model && is_sampled(model, work)};
    current.span = layerscope_inference_begin(model ? model->network : NULL);
}

/* Of what the figures of generation cannot show. */
static void note_once(Model *model, _Atomic bool *has_noted, const char *text)
{
    if (!atomic_exchange(has_noted, true))
        layerscope_network_note(model->network, text);
}

static int32_t evaluate(Target target, void *context, const Batch *batch, bool is_encoding)
{
    int32_t (*real)(void *, Batch) = (int32_t (*)(void *, Batch))target.function;
    if (!context || !is_recording(target))
        return real ? real(context, *batch) : FAILED;
    Model *model = model_of(context);
    History *history = history_of(context);
    Work work = work_of(history, context, batch, is_encoding);
    if (model && work.is_mixed)
        note_once(model, &model->has_mixed,
                  "It served several sequences at once, whose requests cannot be told apart. So tokens a second are of "
                  "all together, and the counts and the times to a first token are rough.");
    if (model && work.phase == DECODE && work.tokens > work.sequences)
        note_once(model, &model->has_drafts,
                  "Some steps checked a draft of several tokens, as in speculative decoding. Each counts as one token, "
                  "so more were generated, and faster, than is shown.");
    begin_evaluation(model, work);
    int32_t status = end_evaluation(real(context, *batch));
    if (!status) /* A server tries a batch again if the cache has no room. */
        remember(history, batch, work);
    return status;
}

HOOK int32_t llama_decode(void *context, Batch batch) { return evaluate(TARGET(), context, &batch, false); }
HOOK int32_t llama_encode(void *context, Batch batch) { return evaluate(TARGET(), context, &batch, true); }

/* Under the lock. It gives MOST_SCHEDULERS if there is none. */
static int place_of(void *scheduler)
{
    int at = 0;
    while (at < MOST_SCHEDULERS && observers[at].scheduler != scheduler)
        at++;
    return at;
}

static void note_observer(void *scheduler, Observer own)
{
    pthread_mutex_lock(&preload_lock);
    int at = place_of(scheduler);
    if (at == MOST_SCHEDULERS && own.function)
        has_lost_observer |= (at = place_of(NULL)) == MOST_SCHEDULERS;
    if (at < MOST_SCHEDULERS) {
        observers[at].scheduler = own.function ? scheduler : NULL;
        observers[at].own = own;
    }
    pthread_mutex_unlock(&preload_lock);
}

HOOK void ggml_backend_sched_set_eval_callback(void *scheduler, Callback function, void *data)
{
    Target target = TARGET();
    note_observer(scheduler, (Observer){function, data});
    if (target.function)
        ((void (*)(void *, Callback, void *))target.function)(scheduler, function, data);
}

HOOK void ggml_backend_sched_free(void *scheduler)
{
    Target target = TARGET();
    note_observer(scheduler, (Observer){0});
    if (current.scheduler == scheduler)
        current.scheduler = NULL;
    if (target.function)
        ((void (*)(void *))target.function)(scheduler);
}

static int compute(void *scheduler, void *graph)
{
    current.scheduler = scheduler;
    pthread_mutex_lock(&preload_lock);
    int at = place_of(scheduler);
    Observer own = at < MOST_SCHEDULERS ? observers[at].own : (Observer){0};
    bool knows_own = !has_lost_observer;
    pthread_mutex_unlock(&preload_lock);
    if (knows_own) /* An exception may have left ours there. */
        api.ggml_backend_sched_set_eval_callback(scheduler, own.function, own.data);
    if (!(current.has_nodes &= knows_own))
        return api.ggml_backend_sched_graph_compute_async(scheduler, graph);
    Work work = current.work;
    int64_t attended = work.sequences == 1 && work.context >= 0 ? work.context + work.tokens : 0;
    return compute_by_node(current.model, scheduler, graph, own, attended);
}

/* The first node of an evaluation looks up its tokens' embeddings. Other graphs only move the cache. */
static int64_t tokens_in(void *graph)
{
    Tensor *first = api.ggml_graph_n_nodes(graph) ? api.ggml_graph_node(graph, 0) : NULL;
    return first && !strcmp(api.ggml_op_desc(first), "GET_ROWS") ? api.ggml_nrows(first) : 0;
}

HOOK int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph)
{
    Target target = TARGET();
    int (*real)(void *, void *) = (int (*)(void *, void *))target.function;
    if (!is_recording(target) || real != api.ggml_backend_sched_graph_compute_async)
        return real ? real(scheduler, graph) : FAILED;
    if (current.model && !current.is_bare)
        return compute(scheduler, graph);
    /* A caller that looks `llama_decode` up by itself, as ctypes does, has passed its hook by. */
    int64_t tokens = tokens_in(graph);
    if (!tokens)
        return real(scheduler, graph);
    begin_evaluation(model_of(NULL),
                     (Work){.phase = tokens > 1 ? PREFILL : DECODE, .tokens = tokens, .sequences = 1, .context = -1});
    current.is_bare = true;
    return end_evaluation(compute(scheduler, graph));
}

/* AddressSanitizer would refuse to start a program in which it is not the first library. */
HOOK const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
