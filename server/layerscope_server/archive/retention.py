"""Prunes a store, but only of what an archive has."""

import functools
from collections.abc import Iterator

from layerscope_server.archive.location import Location
from layerscope_server.archive.opening import open_storage
from layerscope_server.archive.storage import StorageError, in_parallel
from layerscope_server.archive.writer import Archiver
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store import pruning
from layerscope_server.store.folder import Store
from layerscope_server.store.recording import Recording


def ask_archive(store: Store, location: Location) -> pruning.Released:
    archiver = Archiver(open_storage(location))
    list(in_parallel(functools.partial(_look_up, archiver), store.recordings()))
    return archiver.confirmed


def prune(
    store: Store, archiver: Archiver, max_bytes: int | None, max_seconds: float | None, *, reachable: bool
) -> Iterator[pruning.Cut]:
    """The archive is asked again before each cut. While it cannot be, what it confirmed earlier may still go."""
    for cut in pruning.plan(store, max_bytes, max_seconds, archiver.confirmed):
        try:
            if reachable and not _look_up(archiver, cut.recording):
                continue
        except StorageError:
            reachable = False
        try:
            if pruning.carry_out(store, cut, archiver.confirmed):
                yield cut
        except InputError as error:
            log.warning("cannot prune %s: %s", cut, error)


def _look_up(archiver: Archiver, recording: Recording) -> bool:
    """False for one that is damaged or gone."""
    try:
        archiver.look_up(recording)
    except StorageError:
        raise
    except (FileNotFoundError, InputError):
        return False
    return True
