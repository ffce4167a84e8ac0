/* The operations and bytes of a node, by the rules of docs/efficiency.md. */
#include "preload.h"

bool is_among(const char *word, const char *list)
{
    size_t size = strlen(word);
    for (const char *at = list; size && (at = strstr(at + 1, word));)
        if (at[-1] == ' ' && at[size] == ' ')
            return true;
    return false;
}

/* The name comes after every field that is read, so if it is in its place and the sizes agree, so are the others. */
bool is_readable(const Tensor *node)
{
    if (api.ggml_get_name(node) != node->name)
        return false;
    uint64_t rows = (uint64_t)node->ne[1] * (uint64_t)node->ne[2] * (uint64_t)node->ne[3];
    return rows == (uint64_t)api.ggml_nrows(node) &&
           rows * (uint64_t)node->ne[0] == (uint64_t)api.ggml_nelements(node) &&
           node->nb[0] == api.ggml_element_size(node);
}

static int64_t count_of(const Tensor *tensor) { return tensor ? api.ggml_nelements(tensor) : 0; }

/* Of this many of its elements. */
static int64_t size_in(const Tensor *tensor, int64_t count)
{
    return tensor ? count * (int64_t)api.ggml_type_size(tensor->type) / api.ggml_blck_size(tensor->type) : 0;
}

int64_t size_of(const Tensor *tensor) { return size_in(tensor, count_of(tensor)); }

/* ggml multiplies quantised weights as integers, except in BLAS. The CPU widens 16-bit floats. */
static const char *arithmetic_of(const Tensor *matrix, const char *backend)
{
    const char *type = api.ggml_type_name(matrix->type);
    if (api.ggml_blck_size(matrix->type) > 1 && strcmp(backend, "BLAS"))
        return "int8";
    if (is_among(backend, " CPU BLAS "))
        return "float32";
    return !strcmp(type, "f16") ? "float16" : !strcmp(type, "bf16") ? "bfloat16" : "float32";
}

static int operations_an_element(const char *op)
{
    static const char *const lists[] = {
        " CONT DUP CONCAT REPEAT PAD ",
        " ADD ADD1 SUB MUL DIV SQR SQRT LOG SIN COS SCALE CLAMP NEG ABS EXP TANH SIGMOID RELU GELU GELU_ERF GELU_QUICK "
        "SILU ",
        " SWIGLU GEGLU REGLU GEGLU_ERF GEGLU_QUICK SWIGLU_OAI ",
        " ROPE ",
        " RMS_NORM RMS_NORM+MUL ",
        " NORM SOFT_MAX ",
    };
    for (int count = 0; count < 6; count++)
        if (is_among(op, lists[count]))
            return count;
    return -1;
}

/* The cache is padded, and the padding is passed over. */
static Cost cost_of_attention(const Tensor *node, int64_t attended)
{
    const Tensor *queries = node->src[0], *keys = node->src[1], *values = node->src[2];
    int64_t positions = attended && attended < keys->ne[1] ? attended : keys->ne[1];
    int64_t cached = size_of(keys) + size_of(values) + size_of(node->src[3]);
    return (Cost){2 * api.ggml_nrows(queries) * positions * (keys->ne[0] + values->ne[0]),
                  size_of(queries) + size_of(node) + cached / keys->ne[1] * positions, "float32"};
}

Cost cost_of(const Tensor *node, const char *op, const char *backend, int64_t attended)
{
    const Cost unknown = {-1, -1, NULL};
    if (!is_readable(node) || !node->src[0])
        return unknown;
    const Tensor *first = node->src[0];
    int64_t count = count_of(node), bytes = size_of(node);
    for (int at = 0; at < MOST_SOURCES; at++)
        bytes += size_of(node->src[at]);
    if (!strcmp(op, "MUL_MAT"))
        return (Cost){2 * first->ne[0] * count, bytes, arithmetic_of(first, backend)};
    if (!strcmp(op, "MUL_MAT_ID")) {
        /* Which experts several tokens share depends on their values. */
        bool is_one_token = node->ne[2] == 1 && first->ne[2];
        bytes = is_one_token ? bytes - size_of(first) + size_of(first) / first->ne[2] * node->ne[1] : -1;
        return (Cost){2 * first->ne[0] * count, bytes, arithmetic_of(first, backend)};
    }
    if (!strcmp(op, "FLASH_ATTN_EXT") && count_of(node->src[1]) && node->src[2])
        return cost_of_attention(node, attended);
    if (!strcmp(op, "GET_ROWS"))
        return (Cost){0, size_in(first, count) + size_of(node), NULL};
    if (is_among(op, " SET_ROWS CPY "))
        return (Cost){0, size_of(first) + size_in(node, count_of(first)), NULL};
    if (is_among(op, " SUM SUM_ROWS MEAN ARGMAX "))
        return (Cost){count_of(first), bytes, "float32"};
    int each = operations_an_element(op);
    return each < 0 ? unknown : (Cost){each * count, bytes, each ? "float32" : NULL};
}
