/* libFuzzer's way into the ingest kernel. Beyond memory errors, it checks that a checkpoint loses nothing. */
#include <stdlib.h>
#include <string.h>

#include "ingest.h"

static const char *const TEXTS[ROLE_COUNT] = {"", ROLE_TEXTS};

static Ingest *make(uint8_t options) {
    Ingest *k = calloc(1, sizeof *k);
    k->max_open = options & 4 ? 3 : 1000;
    k->max_spent = options & 8 ? 1 : 1000;
    k->max_intervals = options & 16 ? 2 : 64;
    for (int role = 1; role < ROLE_COUNT; role++)
        memcpy(k->texts[role].bytes, TEXTS[role], k->texts[role].length = strlen(TEXTS[role]));
    return k;
}

static void destroy(Ingest *k) {
    free_ingest(k);
    free(k);
}

/* Any header is passed over, as the indexer does with other packets. */
static void feed(Ingest *k, const uint8_t *data, size_t size, uint8_t options) {
    for (size_t at = 0; at + 8 <= size; at += 8) at = scan(k, data, at, size, options & 1, options & 2 ? 8 : 4);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    uint8_t options = data[size - 1];
    Ingest *first = make(options), *second = make(options);
    Words saved = {0}, again = {0};
    /* A damaged checkpoint must be harmless too. */
    if (options & 32) restore_state(first, data, size / 2 & ~(size_t)7);
    feed(first, data, size - 1, options);
    save_state(first, &saved);
    if (!restore_state(second, (const uint8_t *)saved.words, saved.count * sizeof(u64))) abort();
    feed(first, data, size - 1, options);
    feed(second, data, size - 1, options);
    saved.count = 0;
    save_state(first, &saved);
    save_state(second, &again);
    if (saved.count != again.count || memcmp(saved.words, again.words, saved.count * sizeof(u64))) abort();
    for (Rows *rows = first->rows; !(options & 32) && rows < first->rows + ROWS_COUNT; rows++) {
        const u64 *durations = rows->words[WORD_DURATION_NS], *children = rows->words[WORD_CHILDREN_NS];
        for (size_t row = 0; row < rows->count; row++)
            if (durations[row] >> 63 || children[row] > durations[row]) abort();
    }
    free(saved.words);
    free(again.words);
    destroy(first);
    destroy(second);
    return 0;
}
