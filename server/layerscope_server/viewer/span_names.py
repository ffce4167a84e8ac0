"""What the timeline calls each span, and which spans a search means. static/span_names.js has the same rules."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from layerscope_server.query.measurements import Member
from layerscope_server.text import printable
from layerscope_server.timeline.codes import SpanKind
from layerscope_server.viewer.numbering import Run

_UNKNOWN_NETWORK, _UNKNOWN_LAYER = "unknown network", "unknown layer"
_NUMBER = re.compile(r"#?([1-9][0-9]{0,17})")


class Matches(NamedTuple):
    """The spans that a search means, by the recording's own ids."""

    layers: list[int]
    unknown_layers: bool
    loads_of: list[int]
    inferences_of: list[int]
    """These two are networks."""
    inferences: list[int]


class SpanNames:
    """Of one recording. `titles` has the layers' names as the tables number them, by their common ids."""

    def __init__(self, member: Member, titles: Mapping[int, str]) -> None:
        self._names = {id_: layer.name or "" for id_, layer in member.definitions.layers.items()}
        self._titles = {own: titles[common] for own, common in member.ids.layers.items() if common in titles}
        self._networks = {own: common.name for own, common in member.ids.networks.items()}

    def of(self, kind: int, network: int, layer: int) -> dict[str, str]:
        """The `name`, and for a layer that shares its name with another, a `title` such as `conv #2`."""
        called = self._networks.get(network, _UNKNOWN_NETWORK)
        otherwise: dict[int, str] = {SpanKind.INFERENCE: called, SpanKind.LOAD: f"loading {called}"}
        name = self._names.get(layer, otherwise.get(kind, _UNKNOWN_LAYER))
        title = self._titles.get(layer, name)
        return {"name": name} if title == name else {"name": name, "title": title}

    def matching(self, q: str, runs: list[Run]) -> Matches:
        """Each word must be in the span's title, or be the number of an inference."""
        words = q.lower().split()
        every_inference, numbered = [], []
        for run in runs:
            rest = _lacking(words, self._networks.get(run.series.network, _UNKNOWN_NETWORK))
            numbers = {int(found[1]) if (found := _NUMBER.fullmatch(word)) else 0 for word in rest}
            if not numbers:
                every_inference.append(run.series.network)
            elif len(numbers) == 1 and 0 <= (index := numbers.pop() - 1 - run.numbers_before) < len(run.series.ids):
                numbered.append(int(run.series.ids[index]))
        return Matches(
            layers=[id_ for id_, name in self._names.items() if not _lacking(words, self._titles.get(id_, name))],
            unknown_layers=not _lacking(words, _UNKNOWN_LAYER),
            loads_of=[id_ for id_, name in self._networks.items() if not _lacking(words, f"loading {name}")],
            inferences_of=every_inference,
            inferences=numbered,
        )


def _lacking(words: list[str], title: str) -> list[str]:
    """The words that are not in it, as it is or as a page spells it. `#1` is not in `conv #12`."""
    text = f"{title} {printable(title)}".lower()
    return [word for word in words if word not in text or (_is_numbering(word) and not _has_whole(text, word))]


def _is_numbering(word: str) -> bool:
    return word.startswith("#") and word[1:].isdecimal()


def _has_whole(text: str, word: str) -> bool:
    return bool(re.search(f"{word}(?![0-9])", text))
