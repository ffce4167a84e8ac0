"""Synthetic traffic in Arm NN's shape, with noisy times, made fast enough for tens of millions of spans."""

import struct

import numpy as np

from tests.streams import Stream

LAYERS = 52
SPANS_PER_INFERENCE = LAYERS + 1
_BLOCK = 500


def _fields(data):
    """The positions of an inference's GUIDs, and of its timestamps."""
    guids, times, at = [], [], 0
    while at < len(data):
        end = at + 8 + struct.unpack_from("<I", data, at + 4)[0]
        at += 8
        while at < end:
            kind, length = struct.unpack_from("<I8xI", data + bytes(4), at)
            guids += {1: [at + 4], 3: [at + 8, at + 16, at + 24], 4: [at + 16]}.get(kind, [])
            times += [at + 4] * (kind == 4)
            at += {0: 16 + (length + 3 & ~3), 1: 12, 3: 40, 4: 24}[kind]
    return guids, times


def synthetic(inferences, after=0):
    """The stream, in pieces. With `after`, only what follows that many inferences, a little later."""
    stream, random = Stream(), np.random.default_rng(0)
    chain = stream.chain([f"layer{number}" for number in range(LAYERS)])
    opening = stream.take()
    yield from [] if after else [opening]
    first = next(stream.guids)
    stream.run(chain, 0, [1] * LAYERS)
    template, stride = stream.take(), next(stream.guids) - first
    guids, times = _fields(template)
    guids = [(at, guid) for at in guids if first < (guid := struct.unpack_from("<Q", template, at)[0]) < 1 << 63]
    block = bytearray(template * _BLOCK)

    def column(at):
        return np.ndarray(_BLOCK, "<u8", block, at, len(template))

    # Gaps of about 0.3 us alternate with layers of 2 to 200 us; each varies by about a tenth.
    usual = np.full(len(times), 300.0)
    usual[2:-1:2] = np.geomspace(2_000, 200_000, LAYERS)[random.permutation(LAYERS)]
    now = 10**12 + int(1.1 * usual.sum()) * after
    for done in range(after, inferences, _BLOCK):
        numbers = np.arange(done, done + _BLOCK, dtype="u8") * np.uint64(stride)
        for at, guid in guids:
            column(at)[:] = numbers + np.uint64(guid)
        steps = (usual * random.lognormal(0, 0.1, (_BLOCK, len(times)))).astype("u8")
        clock = (np.uint64(now) + steps.cumsum()).reshape(steps.shape)
        now = int(clock[-1, -1])
        for number, at in enumerate(times):
            column(at)[:] = clock[:, number]
        yield memoryview(block)[: min(_BLOCK, inferences - done) * len(template)]
