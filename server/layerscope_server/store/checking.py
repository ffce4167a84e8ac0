"""Gives a part's files, once they are known to be sound. A damaged part is rebuilt on the way.

The indexer is imported late: with PyArrow it takes longer to load than most reports take to run.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.fields import known_fields
from layerscope_server.store import checksums
from layerscope_server.store.files import read_json
from layerscope_server.store.recording import CHECKPOINT, SUMMARY, Part, stand_ins
from layerscope_server.timeline.summary import Summary

_TABLES = "spans", "samples", "networks", "layers", "counters", "labels", "adoptions"
_OF_THE_FIRST_RELEASE = SUMMARY, CHECKPOINT, *(f"{name}.parquet" for name in _TABLES)


def has_file(part: Part, name: str) -> bool:
    """Whether it should have one."""
    if listed := checksums.read(part.path):
        return name in listed
    return ((part.path if listed is None else _rebuilt(part, checksums.NAME)) / name).exists()


def sound_file(part: Part, name: str, worth_reading: Callable[[int], bool] = checksums.always) -> Path:
    """`worth_reading` is as in `checksums.is_sound`."""
    return (part.path if part.is_sound(name, worth_reading) else _rebuilt(part, name)) / name


def sound_folder(part: Part, worth_reading: Callable[[int], bool] = checksums.always) -> Path:
    listed = checksums.read(part.path)
    names = _OF_THE_FIRST_RELEASE if listed is None else listed or [checksums.NAME]
    damaged = (name for name in names if not checksums.is_sound(part.path / name, listed, worth_reading))
    return _rebuilt(part, name) if (name := next(damaged, None)) else stand_ins.get(part.path, part.path)


def summary_of(part: Part) -> Summary:
    with contextlib.suppress(TypeError, InputError):
        if part.is_sound(SUMMARY):
            return known_fields(Summary, read_json(part.path / SUMMARY))
    if part.is_base:
        from layerscope_server.store.making import resume_indexer

        return resume_indexer(part).summary
    return known_fields(Summary, read_json(_rebuilt(part, SUMMARY) / SUMMARY))


def _rebuilt(part: Part, damaged: str) -> Path:
    from layerscope_server.store.making import rebuilt

    return rebuilt(part, damaged)
