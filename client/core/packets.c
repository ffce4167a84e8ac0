/* Framing, and the GUIDs of labels. */
#include "core.h"

Known ls_known;

void ls_commit(Packets *packets)
{
    if (packets->open_for) {
        char *header = packets->data + packets->size - packets->open_for;
        put32(put32(header, packets->type), (uint32_t)(packets->open_for - HEADER_SIZE));
        packets->open_for = 0;
    }
}

char *ls_reserve(Packets *packets, uint32_t type, size_t size)
{
    if (packets->size + HEADER_SIZE + size > packets->capacity &&
        !packets->enlarge(packets, packets->size + PACKET_SIZE + size))
        return NULL;
    if (!packets->open_for || packets->type != type || packets->open_for + size > PACKET_SIZE) {
        ls_commit(packets);
        packets->type = type;
        packets->size += packets->open_for = HEADER_SIZE;
    }
    packets->open_for += size;
    packets->size += size;
    return packets->data + packets->size - size;
}

/* As in guids.py. */
uint64_t ls_static_guid(const char *text, size_t size)
{
    const uint64_t factor = UINT64_C(0xC6A4A7935BD1E995);
    uint64_t state = 0xC70F6907 ^ size * factor, word;
    for (; size >= 8; text += 8, size -= 8) {
        memcpy(&word, text, 8);
        word *= factor;
        state = (state ^ (word ^ word >> 47) * factor) * factor;
    }
    if (size) {
        word = 0;
        memcpy(&word, text, size);
        state = (state ^ word) * factor;
    }
    state = (state ^ state >> 47) * factor;
    return (state ^ state >> 47) | UINT64_C(1) << 63;
}

void ls_know_labels(void)
{
#define GUID(text) ls_static_guid(text, sizeof text - 1)
    ls_known = (Known){
        .type = GUID("type"),
        .child = GUID("child"),
        .execution_of = GUID("execution_of"),
        .workload = GUID("workload"),
        .backend = GUID("backendId"),
        .task = GUID("task"),
        .failed = GUID("failed"),
        .device_time = GUID("device_time"),
        .start = GUID("ARMNN_PROFILING_SOL"),
        .end = GUID("ARMNN_PROFILING_EOL"),
        .types = {[EXECUTION] = GUID("workload_execution"), [INFERENCE] = GUID("inference"), [LOAD] = GUID("network_load")},
    };
    for (int lane = 0; lane < LANES; lane++) {
        char name[32] = "task ";
        ls_known.lanes[lane] = ls_static_guid(name, (size_t)(put_decimal(name + 5, (uint64_t)lane + 1) - name));
    }
}
