"""Starts and ends of spans, as the queue holds them."""

from layerscope_protocol.span_records import END, FIRST_GUID, GUID_STRIDE, RECORD


def random_records(chance, count, subjects=(1, 2, 3, 900, 2**64 - 1)):
    """Mostly in order and nested, as compact packets expect, and now and then in every other way."""
    records, opened, guid, time, thread = [], [], FIRST_GUID, 10**9, 7
    deep = chance.random() < 0.2
    for _ in range(count):
        time = chance.choice([time + 50, time + 90_000, max(time - 70, 0)] * 9 + [0, 2**62])
        thread = chance.choice([thread] * 9 + [0, 2**32 - 1])
        if opened and chance.random() < (0.1 if deep else 0.5):
            ended = opened.pop(-1 if chance.random() < 0.8 else chance.randrange(len(opened)))
            records.append(RECORD.pack(ended, ended, 0, chance.choice([0] * 5 + [2**63 + 5]), time, thread, END, 0, 0))
            continue
        guid += GUID_STRIDE * chance.choice([1] * 9 + [1000])
        head = chance.choice([*opened[-1:] * 8, 0, guid - GUID_STRIDE, guid + GUID_STRIDE])
        kind, lane, device = (chance.choice(each) for each in ([0, 0, 0, 1, 2], [0] * 6 + [1, 64], [0] * 7 + [1]))
        records.append(RECORD.pack(guid, guid, head, chance.choice(subjects), time, thread, kind, lane, device))
        opened.append(guid)
    return b"".join(records)
