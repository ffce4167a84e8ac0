"""Recordings with known times, and archives and fleet reports made in this process."""

import contextlib
import dataclasses
import functools
import os
from datetime import UTC, datetime

from layerscope_server.archive.inventory import Inventory
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.opening import open_storage
from layerscope_server.archive.writer import Archiver
from layerscope_server.fleet.compute import build_fleet_report
from layerscope_server.query.clickhouse_engine import open_clickhouse
from layerscope_server.query.grouping import Grouping
from layerscope_server.sources.terms import Terms
from layerscope_server.store.appender import Appender
from layerscope_server.store.indexing import compress_next, index_next
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.upkeep import archiving
from tests.selections import selected
from tests.streams import Stream

NAMES = ("in", "conv", "relu", "out")


def day(number):
    """Noon on that day of March 2026, in seconds."""
    return int(datetime(2026, 3, number, 12, tzinfo=UTC).timestamp())


def segments(*runs, names=NAMES, first_id=0):
    """One network's stream. Each of `runs` is a segment: a list of inferences, each a duration for every layer."""
    stream, time, made = Stream(), 1000, []
    for _ in range(first_id):
        next(stream.guids)
    chain = stream.chain(names)
    for inferences in runs:
        for durations in inferences:
            time = stream.run(chain, time, durations)
        made.append(stream.take())
    return made


def steady(conv, count=3):
    return [[10, conv, 100, 10]] * count


def begin(store, started=1, **manifest):
    """An appender that makes a segment of each append."""
    about = {"peer": "127.0.0.1:4000", "process": "test", "pid": 1, "software": "Armnn 22.0"} | manifest
    return Appender(store, Manifest(started_unix_ns=day(started) * 10**9, **about), catch_up, segment_bytes=1)


def catch_up(recording):
    while index_next(recording) or compress_next(recording):
        pass


def record(store, pieces, days=(), ending=Ending.CLOSED, **manifest):
    """`days` are those on which its segments were written."""
    appender = begin(store, *days[:1], **manifest)
    for piece in pieces:
        appender.append(piece)
    appender.finish(ending)
    for path, number in zip(sorted(appender.recording.capture.iterdir()), days, strict=False):
        os.utime(path, (day(number), day(number)))
    return appender.recording


def storage(url):
    """A client takes long to make, so one is kept for as long as the settings stay the same."""
    return _storage(url, frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(1)
def _storage(url, _settings):
    return open_storage(parse_location(url))


def archive(store, url, summaries=False):
    """How many pieces it sent. Without `summaries`, it sends only those that the store has."""
    archiver = Archiver(storage(url))
    send = functools.partial(archiving.send, archiver) if summaries else archiver.send
    return sum(send(recording).pieces for recording in store.recordings())


def fleet(url, *terms, group_by=(), engine=None, cluster=None, by="layer", exact=True, **conditions):
    parsed = Terms.parse(*terms)
    with contextlib.ExitStack() as stack:
        selection = stack.enter_context(selected(parsed.in_inventory(Inventory(storage(url))), **conditions))
        clickhouse = stack.enter_context(open_clickhouse(storage(url), engine, cluster)) if engine else None
        about = {"archive": url, "terms": parsed.text, "exact": exact, "engine": clickhouse}
        return dataclasses.asdict(build_fleet_report(selection, Grouping(by, group_by), **about))


def inferences(url, *terms):
    return sum(network["inferences"]["count"] for network in fleet(url, *terms)["networks"])
