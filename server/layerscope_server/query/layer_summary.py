"""A summary by layer: the tally of some consecutive parts, as a file. `docs/store.md` describes it.

An inference may have spans in several parts. A part's own tally is of its spans alone, and its *seam* is what changes
once they are seen together with those of earlier parts. So the summaries of any run of parts add up exactly.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerscope_server.query.durations import Array, Durations
from layerscope_server.query.tally import First, FirstPart, Samples, Share, Subject, Tally
from layerscope_server.store.compression import OPTIONS, zstd


class Border(NamedTuple):
    """What is kept of each part, also in a roll-up. A later part needs it to find their seam."""

    start: int
    end: int
    lowest_id: int
    highest_id: int
    absent: list[int]
    """The parents and inferences that its spans name, and that are not in it."""
    needs_from: int
    """The start of the earliest part that its seam reaches."""
    inferences: list[tuple[int, int, int, int]]
    """For each network: its id, how many, and the first and the last start. They tell which parts a warm-up is in."""


class Seam(NamedTuple):
    """What changes when a part's spans are seen together with their relatives in earlier parts."""

    start: int
    """Of the part whose seam it is."""
    needs_from: int
    correction: Tally


@dataclass(slots=True)
class LayerSummary:
    """The tally of some consecutive parts, with what it takes to join it to its neighbours."""

    borders: list[Border]
    tally: Tally
    seams: list[Seam]
    """Those that reach before its start. The rest are in `tally`."""
    definitions: int | None
    """If any layer was unknown, the `size` of the definitions then. With more of them, it is out of date."""
    seen_from: int
    """Not 0 if the part before had been pruned, so that a seam with it may have gone unseen."""

    @property
    def start(self) -> int:
        return self.borders[0].start

    @property
    def end(self) -> int:
        return self.borders[-1].end

    def fits(self, start: int) -> bool:
        """Whether it can be part of a total that begins at the offset `start`."""
        seams_fit = all(seam.needs_from >= start or seam.start == start for seam in self.seams)
        return seams_fit and start >= self.seen_from

    def encode(self) -> bytes:
        """A line of JSON, then every histogram's counts, and then their buckets."""
        histograms = [each.histogram() for each in self.tally.durations.values()]
        head = {
            "borders": self.borders,
            "tally": _tally_to_json(self.tally),
            "seams": [(start, needs_from, _tally_to_json(tally)) for start, needs_from, tally in self.seams],
            "definitions": self.definitions,
            "seen_from": self.seen_from,
        }
        counts = (counts.astype("<i8").tobytes() for _, counts in histograms)
        buckets = (buckets.astype("<u2").tobytes() for buckets, _ in histograms)
        line = json.dumps(head, separators=(",", ":")).encode()
        return zstd.compress(b"".join([line, b"\n", *counts, *buckets]), options=OPTIONS)

    @classmethod
    def decode(cls, content: bytes) -> "LayerSummary | None":
        """None if it is damaged, as the spans can stand in for it."""
        try:
            line, _, arrays = zstd.decompress(content).partition(b"\n")
            head, length = json.loads(line), len(arrays) // 10
            histograms = np.frombuffer(arrays, "<u2", length, 8 * length), np.frombuffer(arrays, "<i8", length)
            return cls(
                list(map(Border._make, head["borders"])),
                _tally_from_json(head["tally"], *histograms),
                [Seam(start, needs, _tally_from_json(tally, *histograms)) for start, needs, tally in head["seams"]],
                head["definitions"],
                head["seen_from"],
            )
        except (zstd.ZstdError, ValueError, TypeError, KeyError):
            return None


def merge(summaries: Sequence[LayerSummary]) -> LayerSummary:
    """Of consecutive ones."""
    if len(summaries) == 1:
        return summaries[0]
    start, merged = summaries[0].start, LayerSummary([], Tally(), [], None, max(each.seen_from for each in summaries))
    for summary in summaries:
        merged.borders += summary.borders
        merged.tally.add(summary.tally)
        for seam in summary.seams:
            if seam.needs_from >= start:
                merged.tally.add(seam.correction)
            else:
                merged.seams.append(seam)
    merged.definitions = min((each.definitions for each in summaries if each.definitions is not None), default=None)
    return merged


def _tally_to_json(tally: Tally) -> dict[str, Any]:
    return {
        "durations": [
            (*subject, d.count, d.total_ns, d.self_ns, d.failed, d.min_ns, d.max_ns, d.since_ns, len(d.histogram()[0]))
            for subject, d in tally.durations.items()
        ],
        "shares": [(*share, value) for share, value in tally.shares.items() if value],
        "firsts": list(tally.firsts.items()),
        "counters": list(tally.counters.items()),
        "period": tally.period,
        "has_loose": tally.has_loose,
        "has_amended": tally.has_amended,
    }


def _tally_from_json(saved: dict[str, Any], buckets: Array, counts: Array) -> Tally:
    """A seam has no spans of its own, so it takes nothing from the histograms."""
    durations, at = {}, 0
    for row in saved["durations"]:
        count, total_ns, self_ns, failed, min_ns, max_ns, since_ns, length = row[4:]
        histogram = (buckets[at : at + length], counts[at : at + length]) if length else None
        durations[Subject._make(row[:4])] = Durations(
            count, total_ns, self_ns, failed, min_ns, max_ns, histogram, since_ns
        )
        at += length
    return Tally(
        durations,
        Counter({Share._make(row[:-1]): row[-1] for row in saved["shares"]}),
        {network: _first(*row) for network, row in saved["firsts"]},
        {counter: _samples(*row) for counter, row in saved["counters"]},
        saved["period"] and tuple(saved["period"]),
        saved["has_loose"],
        saved["has_amended"],
    )


def _first(start_ns: int, id_: int, duration_ns: int, self_ns: int, failed: int, parts: Iterable[Any]) -> First:
    return First(start_ns, id_, duration_ns, self_ns, failed, list(map(FirstPart._make, parts)))


def _samples(count: int, total: int, least: int | None, most: int | None, last: Any, job_samples: int) -> Samples:
    return Samples(count, total, least, most, last and tuple(last), job_samples)
