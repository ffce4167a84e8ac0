"""Plays rounds until the answer is clear, or the time is up."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from layerscope_server.diff.compute import pieces_to_compare
from layerscope_server.diff.model import Diff, Outcome
from layerscope_server.diff.runs import CHECK, ROUND, SIDE, read_run
from layerscope_server.diff.sample import Run
from layerscope_server.query.conditions import Piece
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.selection import Selection
from layerscope_server.sources.opening import open_sources
from layerscope_server.store.captures import Progress
from layerscope_server.store.files import locked
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot

FEWEST_ROUNDS = 3
"""These are played whatever the time limit."""
_ROUNDS_TO_TRUST, _MOST_ROUNDS = 5, 200
_NARROW_PERCENT, _CLEAR = 1.0, 4  # With no limit to check: half an interval outright, or so many in the change.


@dataclass(slots=True)
class Match:
    """`play` gives a recording of each candidate, and `compare` sets one's runs against the first's."""

    play: Callable[[int], list[Recording]]
    names: Sequence[str]
    select: Callable[[Sequence[Snapshot]], Selection]
    grouping: Grouping
    compare: Callable[[Sequence[Run], Sequence[Run]], Diff]
    tags: Mapping[str, str]
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    rounds: list[list[Run]] = field(default_factory=list)
    _pieces: list[Piece] | None = None

    def settle(self, seconds: float, progress: Progress) -> list[Diff]:
        """One comparison for each candidate after the first. No round is begun that would end after the limit."""
        began, judged_at = time.monotonic(), _ROUNDS_TO_TRUST
        while True:
            round_began = time.monotonic()
            self._add(self.play(len(self.rounds)))
            now, played = time.monotonic(), len(self.rounds)
            progress(min(round(now - began), round(seconds)), round(seconds))
            is_over = played >= _MOST_ROUNDS or (played >= FEWEST_ROUNDS and 2 * now - round_began - began > seconds)
            if is_over or played >= judged_at:
                base, *others = zip(*self.rounds, strict=True)
                diffs = [self.compare(base, each) for each in others]
                if is_over or all(map(_is_clear, diffs)):
                    return diffs
                judged_at = played + max(played // 4, 1)

    def terms(self, side: int) -> str:
        """They select that candidate's recordings."""
        return f"{CHECK}={self.id},{SIDE}={side + 1}"

    def _add(self, recordings: Sequence[Recording]) -> None:
        for side, recording in enumerate(recordings):
            with locked(recording.capture):
                manifest = recording.manifest()
                manifest.tags |= {CHECK: self.id, SIDE: str(side + 1), ROUND: str(len(self.rounds) + 1), **self.tags}
                manifest.process = self.names[side]
                manifest.write(recording.manifest_path, durably=False)
        with open_sources(recordings) as snapshots:
            everyone = self.select(snapshots)
            if self._pieces is None:
                self._pieces = pieces_to_compare(everyone, self.grouping)
            self.rounds.append([read_run(everyone.of(each), self.grouping, self._pieces) for each in snapshots])


def _is_clear(diff: Diff) -> bool:
    """More rounds would not help a check that could not be made."""
    if diff.undecided:
        return True
    if diff.outcome:
        return diff.outcome != Outcome.UNDECIDED
    wholes = [network.inference for network in diff.networks]
    margins = [(((x.high_percent or 0) - (x.low_percent or 0)) / 2, abs(x.change_percent or 0)) for x in wholes]
    return all(margin <= max(_NARROW_PERCENT, change / _CLEAR) for margin, change in margins)
