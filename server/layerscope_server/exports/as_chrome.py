"""Chrome's trace events, with a thread for each track.

Readers hold times as doubles of microseconds, which lose nanoseconds on a clock that has run for long. So times count
from the first event, and the metadata has its time on the runtime's clock.
"""

import json
import re
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from layerscope_server.exports.columns import joined, microseconds, sparse, write_rows
from layerscope_server.exports.extract import Extract, Subject
from layerscope_server.exports.tracks import Tracks

_ESCAPE = re.compile(r'\\(?:(\\)(?=")|.)')


def write(extract: Extract, file: IO[bytes]) -> None:
    manifest, origin = extract.snapshot.manifest, extract.origin()
    pid = manifest.pid & 0x7FFFFFFF or 1

    def event(phase: str, name: str, args: dict[str, object], **fields: object) -> bytes:
        return _json({"ph": phase, "name": name, "pid": pid, **fields, "args": args})

    file.write(b'{"displayTimeUnit":"ns","metadata":{"origin_ns":"%d"},"traceEvents":[\n' % origin)
    file.write(event("M", "process_name", {"name": manifest.process}))
    tracks = Tracks()
    for spans in extract.spans():
        layout = tracks.lay_out(spans)
        for track, name in layout.new_tracks.items():
            file.write(b",\n" + event("M", "thread_name", {"name": name}, tid=track))
        numbers = joined(b',"inference":', pa.array(layout.inference).cast(pa.string()))
        write_rows(
            file,
            b',\n{"ph":"X","pid":%d,"tid":' % pid,
            pa.array(layout.track).cast(pa.string()),
            b',"ts":',
            microseconds(pa.array(spans.start_ns - origin)),
            b',"dur":',
            microseconds(pa.array(spans.duration_ns)),
            pa.array(map(_describe, spans.subjects), pa.binary()).take(spans.subject),
            pc.if_else(layout.inference > 0, numbers, b""),
            sparse(len(spans.id), {row: b',"attributes":' + _json(own) for row, own in spans.attributes.items()}),
            b"}}",
        )
    for samples in extract.samples():
        events = (event("C", s.title, {s.unit or "value": value}, ts=(t - origin) / 1000) for s, t, value in samples)
        file.write(b"".join(b",\n" + each for each in events))
    file.write(b"\n]}\n")


def _describe(subject: Subject) -> bytes:
    """The last fields of an event, with the arguments left open. There is always one, for a comma to follow."""
    fields = {"name": subject.title, "cat": subject.kind, "args": {"kind": subject.kind, **subject.details()}}
    return b"," + _json(fields)[1:-2]


def _json(value: object) -> bytes:
    """Perfetto 52 refuses a file in which a string ends in a backslash, unless that is written by its number."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _ESCAPE.sub(lambda found: r"\u005c" if found[1] else found[0], text).encode()
