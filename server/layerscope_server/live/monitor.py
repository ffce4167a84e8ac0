"""Watches a store for runtimes that come and go, and follows each."""

import contextlib
import time
from collections.abc import Callable, Sequence

import pyarrow as pa

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_server.errors import InputError
from layerscope_server.live.activity import NO_NETWORK, Activity
from layerscope_server.live.follower import Follower
from layerscope_server.query.averages import MeanNetwork, averages_in
from layerscope_server.query.definitions import Definitions
from layerscope_server.sources.terms import Terms
from layerscope_server.store.compression import zstd
from layerscope_server.store.folder import Store
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import LocalIndex, Snapshot

LINGER_SECONDS = 60
"""How long a runtime stays in view after it has ended."""
_DAMAGE = (InputError, RemoteProtocolError, OSError, EOFError, zstd.ZstdError, pa.ArrowException)


class Runtime:
    """A recording that is being followed."""

    def __init__(self, recording: Recording, manifest: Manifest) -> None:
        self.recording, self.manifest = recording, manifest
        self.follower, self.activity = Follower(recording), Activity()
        self.problem: str | None = None
        self._finished = False
        self._definitions: tuple[int, Definitions] | None = None

    def refresh(self, deadline: float) -> None:
        if self._finished:
            return
        try:
            for spans in self.follower.read(deadline):
                if spans is None:
                    self.activity = Activity()
                else:
                    self.activity.add(spans)
        except _DAMAGE as error:  # or a part was pruned just now; either way it starts afresh
            self.problem, self.follower, self.activity = str(error), Follower(self.recording), Activity()
        else:
            self.problem, self._finished = None, bool(self.manifest.ending) and not self.follower.behind

    @property
    def now_ns(self) -> int | None:
        """The time on the runtime's clock, while it is live. It is reckoned from what came last, so no clock is set."""
        if self.manifest.ending or self.follower.behind:
            return None
        silence = max(0, round((time.time() - self.follower.written) * 1e9))
        return min(max(self.activity.latest_ns, self.follower.sampled_ns) + silence, (1 << 63) - 1)

    def snapshot(self) -> Snapshot:
        """For its loss and its notes. It has no parts."""
        return Snapshot(self.recording.id, LocalIndex(), self.follower.indexer.summary, self.manifest, stored=True)

    def definitions(self) -> Definitions:
        indexer = self.follower.indexer
        if not self._definitions or self._definitions[0] != indexer.summary.bytes:
            self._definitions = indexer.summary.bytes, Definitions.from_tables(indexer.definitions.tables())
        return self._definitions[1]

    def averages(self) -> dict[int, MeanNetwork]:
        return averages_in(self.definitions()) if self.follower.indexer.summary.has_averages else {}

    def networks(self) -> dict[int, str]:
        """Those that have run lately, with their names. There is always one entry."""
        ran = list(dict.fromkeys([*self.activity.networks(), *self.averages()]))
        names = self.definitions().network_names(set(ran) - {NO_NETWORK}) | {NO_NETWORK: "(named spans)"}
        return {id_: names[id_] for id_ in ran} or {NO_NETWORK: ""}


class Monitor:
    """Follows the recordings in `chosen`. With none, it follows the live ones, and failing those the latest.

    With `terms`, it sees only the recordings that match them, now or later.
    """

    def __init__(
        self,
        store: Store,
        chosen: Sequence[Recording],
        on_follow: Callable[[Recording], None],
        terms: Sequence[Terms] = (),
    ) -> None:
        self.store = store
        self.runtimes: list[Runtime] = []
        self.damaged = 0
        self._chosen, self._on_follow, self._terms = chosen, on_follow, terms
        self._matching: dict[Recording, bool] = {}
        self._manifests: dict[Recording, tuple[tuple[int, int], Manifest]] = {}
        self._seen_live: dict[Recording, float] = {}
        self._started = False

    def refresh(self, seconds: float) -> None:
        """It reads for about that long at most, and leaves the rest for the next call."""
        deadline, followed = time.monotonic() + seconds, {runtime.recording: runtime for runtime in self.runtimes}
        self.runtimes = []
        for recording, manifest in self._in_view():
            runtime = followed.get(recording)
            if not runtime or runtime.manifest.resumes != manifest.resumes:
                runtime = Runtime(recording, manifest)
                with contextlib.suppress(*_DAMAGE):
                    self._on_follow(recording)
            runtime.manifest = manifest
            self.runtimes.append(runtime)
        for waiting, runtime in zip(range(len(self.runtimes), 0, -1), self.runtimes, strict=True):
            now = time.monotonic()
            runtime.refresh(now + (deadline - now) / waiting)

    def _in_view(self) -> list[tuple[Recording, Manifest]]:
        """The oldest first, so that a row stays where it is when another runtime connects."""
        now, known = time.monotonic(), self._manifests
        self._manifests, self.damaged = {}, 0
        for recording in self._chosen if self._chosen and not self._terms else self.store.recordings():
            try:
                stat = recording.manifest_path.stat()
                version, manifest = known.get(recording, (None, None))
                if not manifest or not manifest.ending or version != (stat.st_ino, stat.st_mtime_ns):
                    manifest = recording.manifest()
                if not self._matches(recording, manifest):
                    continue
            except FileNotFoundError:
                continue  # removed
            except InputError:
                self.damaged += 1
                continue
            self._manifests[recording] = (stat.st_ino, stat.st_mtime_ns), manifest
            if not manifest.ending or (self._started and recording not in known):  # it may have been and gone
                self._seen_live[recording] = now
        self._started = True
        self._seen_live = {each: seen for each, seen in self._seen_live.items() if now - seen <= LINGER_SECONDS}
        found = sorted(((each, kept[1]) for each, kept in self._manifests.items()), key=lambda p: p[1].started_unix_ns)
        return [pair for pair in found if pair[0] in self._chosen or pair[0] in self._seen_live] or found[-1:]

    def _matches(self, recording: Recording, manifest: Manifest) -> bool:
        if not self._terms or recording in self._chosen:
            return True
        if recording not in self._matching:
            self._matching[recording] = any(terms.match(recording, manifest) for terms in self._terms)
        return self._matching[recording]
