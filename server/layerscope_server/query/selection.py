"""Which inferences a question is about. Every command and page says so in this one way."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerscope_server.errors import InputError
from layerscope_server.query.conditions import Condition, Piece
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import duration, plural

_NAMED = 8


@dataclass(frozen=True, slots=True)
class Selection:
    """The inferences that meet every condition, each whole, and whatever else went on meanwhile.

    Each condition is applied to each recording by itself. An inference's number is its place among those of its
    network, from 1, in order of start and id. Leaving some out does not change the numbers of the rest.
    """

    sources: Sequence[Snapshot]
    _: dataclasses.KW_ONLY
    network: int | str | None = None
    """A name, or else an id."""
    since_ns: int | None = None
    until_ns: int | None = None
    """From the recording's first span or sample. A span is in the range if any of it is."""
    first: int | None = None
    last: int | None = None
    """Numbers. Both ends are included."""
    warmup: int | None = None
    """How many of each network's first inferences or requests to leave out. With None, only `diff` leaves out any."""
    where: tuple[Condition, ...] = ()
    piece: tuple[Condition, ...] = ()
    """Conditions on attributes: the user's, and those of one part of a split."""

    @property
    def by_attribute(self) -> bool:
        return bool(self.where or self.piece)

    @property
    def is_narrowed(self) -> bool:
        """Whether it may leave out some of a network's inferences."""
        return self.by_time or self.by_number or self.by_attribute or bool(self.warmup)

    @property
    def by_time(self) -> bool:
        return self.since_ns is not None or self.until_ns is not None

    @property
    def by_number(self) -> bool:
        return self.first is not None or self.last is not None

    @property
    def is_whole(self) -> bool:
        return self.network is None and not self.is_narrowed

    @property
    def has_the_first(self) -> bool:
        """Whether a network's first selected inference is the first that it ran."""
        return not (self.warmup or self.since_ns or self.by_attribute) and (self.first or 1) == 1

    @property
    def warmup_unit(self) -> str:
        return "request" if any(each.has_requests for each in self.sources) else "inference"

    def of(self, *sources: Snapshot) -> "Selection":
        """The same conditions, on other recordings."""
        return dataclasses.replace(self, sources=sources)

    def with_warmup(self) -> "Selection":
        """The same, but that no warm-up is left out."""
        return dataclasses.replace(self, warmup=0)

    def within(self, piece: Piece) -> "Selection":
        return dataclasses.replace(self, piece=piece.conditions)

    def warms_up_by_request(self, snapshot: Snapshot) -> bool:
        """If so, `choosing.py` finds the warm-up, which need not be the first few by number."""
        return bool(self.warmup) and snapshot.has_requests and snapshot.has_its_start

    def numbers(self, snapshot: Snapshot, *, from_start: bool) -> tuple[int, int | None]:
        """The first and the last. What lacks the recording's start has no warm-up to leave out."""
        warmup = self.warmup or 0 if from_start and not self.warms_up_by_request(snapshot) else 0
        return max(self.first or 1, warmup + 1), self.last

    def networks(self, names: Sequence[Mapping[int, str]]) -> list[set[int]]:
        """The chosen ids among each recording's `names`.

        Every stream counts its ids from 1. So an id is that of the first to have it, and the rest go by its name.
        """
        wanted = self.network
        if wanted is None:
            return [set(own) for own in names]
        by_name = [{id_ for id_, name in own.items() if name == wanted} for own in names]
        if any(by_name):
            return by_name
        by_id = [{id_ for id_ in own if str(id_) == str(wanted)} for own in names]
        meant = next((own[id_] for own, ids in zip(names, by_id, strict=True) for id_ in ids), None)
        if meant is None:
            raise InputError(f"there is no network {str(wanted)!r}; {_choices(names)}")
        namesakes = [{id_ for id_, name in own.items() if name == meant} for own in names]
        return [alike & ids or alike for alike, ids in zip(namesakes, by_id, strict=True)]

    def describe(self) -> list[str]:
        """Its conditions, other than the network and the warm-up, as phrases."""
        phrases = []
        if self.by_time:
            until = "the end" if self.until_ns is None else duration(self.until_ns)
            phrases.append(f"from {duration(self.since_ns) if self.since_ns else 'the start'} to {until}")
        if self.by_number and self.first == self.last:
            phrases.append(f"inference {self.first:,}")
        elif self.by_number:
            phrases.append(f"inferences {self.first or 1:,} to {'the last' if self.last is None else f'{self.last:,}'}")
        return phrases + [f"where {condition}" for condition in self.where]


def _choices(names: Sequence[Mapping[int, str]]) -> str:
    known = list(dict.fromkeys(f"{name} (id {id_})" for own in names for id_, name in own.items()))
    if not known:
        return "none was described or ran"
    more = f" and {plural(len(known) - _NAMED, 'other')}" if known[_NAMED:] else ""
    return f"there {'are' if known[1:] else 'is'} {', '.join(known[:_NAMED])}{more}"
