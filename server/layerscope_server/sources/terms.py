"""Which recordings a question is about, as users write it: `model=v3,host=cam-*,date=2026-03-01..`."""

import re
from dataclasses import dataclass
from datetime import date

from layerscope_server.archive.inventory import Entry, Inventory
from layerscope_server.errors import InputError

DATE, RECORDING = "date", "recording"
_TAG = "tag."
_KEY = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_NEXT_TERM = re.compile(rf"(?<!\\),\s*(?={_KEY}=)")


def value_of(entry: Entry, key: str) -> str | None:
    """For any key but the date, which belongs to a piece."""
    manifest = entry.head.manifest
    own = {
        "host": manifest.host,
        "software": manifest.software,
        "hardware": entry.head.summary.hardware,
        "process": manifest.process,
        RECORDING: entry.id,
    }
    return (own[key] if key in own else manifest.tags.get(key.removeprefix(_TAG))) or None


def check_key(key: str) -> str:
    if not re.fullmatch(_KEY, key):
        raise InputError(f"{key!r} is neither host, software, hardware, process, recording, date nor a tag's name")
    return key


@dataclass(frozen=True, slots=True)
class Selection:
    """Terms with the same key are alternatives. Every key must match."""

    text: str
    patterns: dict[str, list[list[str]]]
    """Each as the stretches of text between its stars."""
    dates: list[tuple[str, str]]

    @classmethod
    def parse(cls, *given: str) -> "Selection":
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

    def find(self, catalog: Inventory) -> list[Entry]:
        """Lists only the days that are wanted, and reads one commit of each recording that ran on them."""
        catalog.check()
        dates = [day for day in catalog.dates() if not self.dates or any(a <= day <= b for a, b in self.dates)]
        entries = catalog.entries(catalog.pieces(dates), lambda name: self._allows(RECORDING, name))
        others = self.patterns.keys() - {RECORDING}
        if found := [entry for entry in entries if all(self._allows(key, value_of(entry, key)) for key in others)]:
            return found
        if not self.text:
            raise InputError(f"there are no recordings in {catalog.storage.location}")
        raise InputError(f"no recording in {catalog.storage.location} matches {self.text}{self._hint(entries)}")

    def _allows(self, key: str, value: str | None) -> bool:
        return key not in self.patterns or any(_matches(pattern, value or "") for pattern in self.patterns[key])

    def _hint(self, entries: list[Entry]) -> str:
        for key in self.patterns if entries else ():
            values = sorted({value_of(entry, key) or "" for entry in entries})
            if key != RECORDING and not any(self._allows(key, value) for value in values):
                known = [value for value in values if value]
                return (
                    f"; {key} is {', '.join(known[:8])}{', ...' * (len(known) > 8)}" if known else f"; none has {key}"
                )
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
