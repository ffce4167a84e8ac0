"""Finds recordings by what is known of them, as users write it: `model=v3,host=cam-*,date=2026-03-01..`."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date
from typing import Protocol

from layerscope_server.archive.index import ArchivedIndex
from layerscope_server.archive.inventory import Inventory
from layerscope_server.archive.location import Location
from layerscope_server.archive.opening import open_storage
from layerscope_server.archive.reader import Archived
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.sources.retrying import tries
from layerscope_server.store.folder import Store
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.text import printable
from layerscope_server.timeline.summary import Summary

DATE, RECORDING = "date", "recording"
DEVICE = "(device)"
"""A key that no user can write, as a tag may be called `device`."""
_TAG = "tag."
_KEY = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_NEXT_TERM = re.compile(rf"(?<!\\),\s*(?={_KEY}=)")
_MOST_VALUES = 8


class Described(Protocol):
    """A recording, wherever it is."""

    @property
    def id(self) -> str: ...

    @property
    def manifest(self) -> Manifest: ...

    @property
    def summary(self) -> Summary: ...


@dataclass(frozen=True)
class _Stored:
    """A store's recording, whose stream is read only if a term asks for its hardware."""

    recording: Recording
    manifest: Manifest

    @property
    def id(self) -> str:
        return self.recording.id

    @functools.cached_property
    def summary(self) -> Summary:
        with open_snapshot(self.recording) as snapshot:
            return snapshot.summary


def value_of(described: Described, key: str) -> str | None:
    """For any key but the date, which belongs to a part."""
    if key == "hardware":
        return described.summary.hardware or None
    if key == DEVICE:
        return device_of(described)
    manifest = described.manifest
    own = {"host": manifest.host, "software": manifest.software, "process": manifest.process, RECORDING: described.id}
    return (own[key] if key in own else manifest.tags.get(key.removeprefix(_TAG))) or None


def device_of(described: Described) -> str:
    """A file, or plain TCP, names no host."""
    return described.manifest.host or described.id


def date_of_part(snapshot: Snapshot, part: int) -> str:
    """In UTC. Only an archive dates each part; anywhere else, a recording has the date on which it began."""
    if isinstance(snapshot.index, ArchivedIndex):
        return snapshot.index.parts[part].date
    return _first_day(snapshot.manifest)


def _first_day(manifest: Manifest) -> str:
    return manifest.started.astimezone(UTC).date().isoformat()


def check_key(key: str) -> str:
    if not re.fullmatch(_KEY, key):
        raise InputError(f"{key!r} is neither host, software, hardware, process, recording, date nor a tag's name")
    return key


@dataclass(frozen=True, slots=True)
class Terms:
    """Terms with the same key are alternatives. Every key must match."""

    text: str
    patterns: dict[str, list[list[str]]]
    """Each as the stretches of text between its stars."""
    dates: list[tuple[str, str]]

    @classmethod
    def parse(cls, *given: str) -> "Terms":
        self = cls(",".join(given), {}, [])
        for term in (term for text in given for term in _NEXT_TERM.split(text)):
            key, equals, value = term.partition("=")
            if not equals:
                raise InputError(f"{term!r} is not KEY=VALUE, as in model=v3, host=cam-* or date=2026-03-01..")
            if check_key(key) == DATE:
                self.dates.append(_date_range(value))
            else:
                stretches = [re.sub(r"\\([*,])", r"\1", text) for text in re.split(r"(?<!\\)\*", value)]
                self.patterns.setdefault(key, []).append(stretches + [""] * (key == RECORDING))
        return self

    def in_archive(self, location: Location) -> list[Archived]:
        return self.in_inventory(Inventory(open_storage(location)))

    def in_inventory(self, inventory: Inventory) -> list[Archived]:
        """The oldest first. It lists only the wanted days, and reads one commit of each recording that ran on them."""
        inventory.check()
        dates = list(filter(self._allows_date, inventory.dates()))
        entries, damaged = inventory.entries(inventory.pieces(dates), lambda name: self._allows(RECORDING, name))
        if damaged and not entries:
            raise damaged[0]
        self._leave_out(damaged)
        others, location = self.patterns.keys() - {RECORDING}, inventory.storage.location
        if found := [entry for entry in entries if all(self._allows(key, value_of(entry, key)) for key in others)]:
            found.sort(key=lambda entry: entry.manifest.started_unix_ns)
            return [Archived.of(inventory, entry, by_date=bool(self.dates)) for entry in found]
        if not self.text:
            raise InputError(f"there are no recordings in {location}")
        raise InputError(f"no recording in {location} matches {self.text}{self._hint(entries)}")

    def in_store(self, store: Store) -> list[Recording]:
        """The oldest first."""
        listed, damaged = store.listing()
        found = []
        for recording, manifest in reversed(listed):
            try:
                found += [recording] * self.match(recording, manifest)
            except InputError as error:
                damaged[recording] = error
        self._leave_out(damaged.values())
        if found:
            return found
        hint = self._hint([_Stored(*pair) for pair in listed if pair[0] not in damaged])
        raise InputError(
            f"there is no file {self.text}, and no recording in {store.path} matches it{hint}; "
            "to select from an archive, give --from"
        )

    def _leave_out(self, problems: Iterable[InputError]) -> None:
        doubt = f", though it may match {self.text}" if self.text else ""
        for line in filter(tries().is_news, (f"A recording is left out{doubt}: {problem}" for problem in problems)):
            log.warning("%s", printable(line))

    def match(self, recording: Recording, manifest: Manifest) -> bool:
        return self.describe(_Stored(recording, manifest))

    def describe(self, described: Described) -> bool:
        on_the_day = self._allows_date(_first_day(described.manifest))
        return on_the_day and all(self._allows(key, value_of(described, key)) for key in self.patterns)

    def _allows_date(self, day: str) -> bool:
        return not self.dates or any(first <= day <= last for first, last in self.dates)

    def _allows(self, key: str, value: str | None) -> bool:
        return key not in self.patterns or any(_matches(pattern, value or "") for pattern in self.patterns[key])

    def _hint(self, candidates: Sequence[Described]) -> str:
        """The values that there are, of a key that nothing matches."""
        for key in self.patterns if candidates else ():
            values = sorted({value_of(each, key) or "" for each in candidates})
            if key == RECORDING or any(self._allows(key, value) for value in values):
                continue
            if not (known := [value for value in values if value]):
                return f"; none has {key}"
            return f"; {key} is {', '.join(known[:_MOST_VALUES])}{', ...' if known[_MOST_VALUES:] else ''}"
        return ""


def _matches(stretches: list[str], value: str) -> bool:
    if len(stretches) == 1:
        return value == stretches[0]
    at = len(stretches[0]) if value.startswith(stretches[0]) else -1
    for stretch in stretches[1:-1]:
        if at < 0 or (at := value.find(stretch, at)) < 0:
            return False
        at += len(stretch)
    return at >= 0 and value[at:].endswith(stretches[-1])


def _date_range(text: str) -> tuple[str, str]:
    first, dots, last = text.partition("..")
    try:
        since = date.fromisoformat(first) if first or not dots else date.min
        until = (date.fromisoformat(last) if last else date.max) if dots else since
    except ValueError:
        raise InputError(f"{text!r} is not a date like 2026-03-01, or a range like 2026-03-01..2026-03-07") from None
    return since.isoformat(), until.isoformat()
