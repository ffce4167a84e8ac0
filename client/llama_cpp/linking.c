/* Finds the real functions. They may be in a library that was opened privately, as ctypes does, and a process may have
 * several copies of ggml, of which only llama.cpp's is profiled.
 */
#include "preload.h"

#include <dlfcn.h>
#include <link.h>

Api api;

enum { MOST_TARGETS = 256 };
static Target targets[MOST_TARGETS];
static _Atomic unsigned target_count;

static void *object_at(void *address)
{
    Dl_info found;
    return address && dladdr(address, &found) ? found.dli_fbase : NULL;
}

/* In a library, or in those that it needs. One that has the symbol is kept loaded. */
static void *symbol_in(const char *path, const char *name)
{
    void *library = *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL,
         *symbol = library ? dlsym(library, name) : NULL;
    if (object_at(symbol) == object_at(&api))
        symbol = NULL;
    if (library && !symbol)
        dlclose(library);
    return symbol;
}

static void *symbol_near(void *address, const char *name)
{
    Dl_info found;
    return dladdr(address, &found) ? symbol_in(found.dli_fname, name) : NULL;
}

static int list_library(struct dl_phdr_info *library, size_t size, void *paths)
{
    (void)size;
    ls_add(paths, library->dlpi_name, strlen(library->dlpi_name) + 1);
    return 0;
}

/* For a call that was its function's last step, and so seems to come from elsewhere. */
static void *symbol_anywhere(const char *name)
{
    Packets paths = ls_buffer();
    dl_iterate_phdr(list_library, &paths);
    void *symbol = NULL;
    for (size_t at = 0; !symbol && at < paths.size; at += strlen(paths.data + at) + 1)
        symbol = symbol_in(paths.data + at, name);
    free(paths.data);
    return symbol;
}

/* A batch of one token has each of its arrays but that of the embeddings, and nothing after them. */
static bool knows_batch(const Api *found)
{
    Batch batch = {0};
    batch = found->llama_batch_init(1, 0, 1);
    bool is_known = !batch.count && batch.tokens && !batch.embeddings && batch.positions && batch.sequence_counts &&
                    batch.sequences && batch.outputs;
    found->llama_batch_free(batch);
    return is_known;
}

/* Whether the library at this address is llama.cpp, in a build that can be profiled. The first such is the only one. */
static bool is_profiled(void *address)
{
    static void *_Atomic chosen;
    static _Atomic bool has_warned;
    void *library = object_at(address);
    if (!library || object_at(symbol_near(address, "llama_get_model")) != library)
        return false;
    Api found = {0};
    const char *missing = NULL;
#define FIND(result, name, ...)                                                                                        \
    if (!(found.name = (result (*)(__VA_ARGS__))symbol_near(address, #name)))                                          \
        missing = #name;
    NEEDED(FIND)
    found.ggml_version = (const char *(*)(void))symbol_near(address, "ggml_version");
    found.knows_batch = !missing && knows_batch(&found);
    pthread_mutex_lock(&preload_lock);
    if (!missing && !chosen) {
        api = found;
        chosen = library;
    }
    pthread_mutex_unlock(&preload_lock);
    if (chosen != library && !atomic_exchange(&has_warned, true))
        ls_warn(NULL, ALWAYS, "this build of llama.cpp is not profiled: %s%s",
                missing ? "it has no " : "the process has another", missing ? missing : "");
    return chosen == library;
}

Target find_target(const char *name, void *caller)
{
    for (unsigned at = 0, count = target_count; at < count; at++)
        if (targets[at].caller == caller && targets[at].name == name)
            return targets[at];
    int saved = errno;
    Target target = {.caller = caller, .name = name};
    if (!(target.function = dlsym(RTLD_NEXT, name)) && !(target.function = symbol_near(caller, name)))
        target.function = symbol_anywhere(name);
    /* What ggml is asked by others, such as an image encoder or whisper.cpp, is none of llama.cpp's evaluations. */
    target.is_profiled = target.function && is_profiled(strncmp(name, "llama_", 6) ? caller : target.function);
    dlerror();
    pthread_mutex_lock(&preload_lock);
    if (target.function && target_count < MOST_TARGETS) {
        targets[target_count] = target;
        target_count++;
    }
    pthread_mutex_unlock(&preload_lock);
    errno = saved;
    return target;
}
