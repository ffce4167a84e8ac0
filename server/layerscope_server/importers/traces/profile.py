"""Recognises a trace, and tells from its events whose it is."""

import dataclasses
import itertools
import re

from layerscope_server.errors import InputError
from layerscope_server.importers import onnxruntime
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.logs import BETWEEN
from layerscope_server.text import plural

# A brace before the opening would be taken for a log's stamp, as each event's line can start with one too.
_IN_AN_OBJECT = r'(?:\{[ \t]{0,8})?"traceEvents"\s{0,64}:\s{0,64}\['
# A log can hold other arrays of objects, so the first must have a key that only a trace event would.
_BARE = rf"\[(?={BETWEEN}" r'\{[^{}]{0,800}"(?:(?:ph|dur|tid)"\s*:|args"\s*:\s*\{))'
OPENING = re.compile(f"{_IN_AN_OBJECT}|{_BARE}")
MARKS = '"traceEvents"', '"ph"', '"dur"', '"tid"', '"args"'
_HEAD = 1 << 16


def read(source: ProfileText) -> Conversion:
    head = ""
    while len(head) < _HEAD and (chunk := next(source.chunks, None)) is not None:
        head += chunk
    opening = OPENING.match(head)
    head = head[opening.end() if opening else head.find("[") + 1 :]
    if onnxruntime.wrote(head[: _HEAD // 2]):
        return onnxruntime.read(dataclasses.replace(source, chunks=itertools.chain(["[" + head], source.chunks)))

    # These load NumPy, which most commands can start without.
    from layerscope_server.importers.traces import kineto, named
    from layerscope_server.importers.traces.events import Reader
    from layerscope_server.importers.traces.table import Table

    reader, table, last = Reader(itertools.chain([head], source.chunks)), Table(), None
    try:
        for batch in reader:
            table.add(batch)
            last = batch.events[-1].cat if batch.events else last
    except ValueError as error:
        raise InputError(f"cannot read event {reader.count + 1:,} of {source.name}: {error}") from None
    cut = f"cut off after {plural(reader.count, 'event')}"
    if reader.is_cut_off and not len(table):
        raise InputError(f"{source.name} has no spans: it is {cut}")
    notes = [f"The trace is {cut}. All that is whole before that is counted."] * reader.is_cut_off
    if kineto.wrote(table):
        return kineto.convert(source.name, table, notes, cut_among=(last or "") if reader.is_cut_off else None)
    return named.convert(source.name, table, notes)
