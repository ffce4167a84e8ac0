"""The selected recordings, numbered for the queries, with an engine to ask about them."""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from layerscope_server.archive.inventory import Entry, Inventory
from layerscope_server.archive.storage import in_parallel
from layerscope_server.errors import InputError
from layerscope_server.fleet import queries
from layerscope_server.query.engine import Engine, Table
from layerscope_server.query.structures import Structures
from layerscope_server.report.model import Times
from layerscope_server.sources.terms import DATE, value_of


class Place(NamedTuple):
    """Of a piece. The queries see these as columns of its spans."""

    recording: int
    device: int
    dialect: int
    cohort: int
    from_start: int


def device_of(entry: Entry) -> str:
    """A file, or plain TCP, names no host."""
    return entry.head.manifest.host or entry.id


class Scope:
    def __init__(
        self, catalog: Inventory, engine: Engine, entries: list[Entry], group_by: Sequence[str] = (), warmup: int = 0
    ) -> None:
        self.catalog, self.entries, self.warmup, self._engine = catalog, entries, warmup, engine
        self.structures = Structures(catalog.storage, entries)
        self.spans = list(in_parallel(catalog.spans_in, entries))
        self.devices = sorted({device_of(entry) for entry in entries})
        groups = {
            piece: tuple(piece.date if key == DATE else value_of(entry, key) for key in group_by)
            for entry in entries
            for piece in entry.pieces
        }
        ordered = sorted(set(groups.values()), key=lambda values: [_natural(value) for value in values])
        self.cohorts = [dict(zip(group_by, values, strict=True)) for values in ordered]
        cohorts, devices = ({key: at for at, key in enumerate(keys)} for keys in (ordered, self.devices))
        self.places = {
            piece.table("spans"): Place(
                number,
                devices[device_of(entry)],
                dialect.number,
                cohorts[groups[piece]],
                int(not entry.pieces[0].start),
            )
            for number, (entry, dialect) in enumerate(zip(entries, self.structures.dialect_of, strict=True))
            for piece in entry.pieces
        }
        self._slots = [
            (dialect.number, own_id, int(kind), slot)
            for dialect in self.structures.dialects.values()
            for own_id, (kind, slot) in dialect.slots.items()
        ]
        self._check()

    def _check(self) -> None:
        """An engine may pass over a file that it cannot find, and every figure would then be quietly wrong."""
        [(found,)] = self.rows(queries.COUNT)
        if found != sum(self.spans):
            location = self.catalog.storage.location
            raise InputError(f"the engine finds {found:,} spans in {location}, whose commits list {sum(self.spans):,}")

    def rows(
        self, query: str, only: Container[int] | None = None, narrow: str = "", **tables: Table
    ) -> list[tuple[Any, ...]]:
        """Over all the recordings, or those with the numbers in `only`."""
        places = {key: place for key, place in self.places.items() if only is None or place.recording in only}
        if not places:
            return []
        tables["slots"] = Table("slot_dialect slot_id slot_kind slot_number", self._slots)
        query = query.format(slots=self.structures.slots, devices=len(self.devices))
        own = Table(" ".join(Place._fields), list(places.values()))
        return self._engine.rows(f"{queries.opening(self.warmup, narrow)} {query}", list(places), own, tables)

    def times(self, measured: str, **tables: Table) -> dict[int, Times]:
        """By series."""
        found, targets = {}, []
        for series, bucket, below, count, total, children, least, most, failed in self.rows(
            measured + queries.BUCKETS, None, "", **tables
        ):
            targets.append((series, bucket, below, count))
            found[series] = Times(
                count=count,
                total_ns=total,
                self_ns=total - children,
                min_ns=least,
                mean_ns=(2 * total + count) // (2 * count),
                max_ns=most,
                failed=failed,
            )
        tables["targets"] = Table("target_series target_bucket target_below target_count", targets)
        exact = self.rows(measured + queries.DURATIONS, None, queries.IN_A_TARGET, **tables) if found else []
        for series, duration, below, upto in exact:
            for percent in queries.PERCENTS:
                if 100 * below < percent * found[series].count <= 100 * upto:
                    setattr(found[series], f"p{percent}_ns", duration)
        return found


def _natural(value: str | None) -> tuple[bool, list[tuple[int, str]]]:
    """So that v10 comes after v9, and recordings that have no value come last."""
    runs = re.split(r"([0-9]+)", value or "")
    return value is None, [(len(run.lstrip("0")), run) if at % 2 else (0, run) for at, run in enumerate(runs)]
