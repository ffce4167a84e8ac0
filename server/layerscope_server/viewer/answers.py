"""Checks a question's parameters, and finds who answers it. `docs/viewer.md` describes each."""

import functools
import inspect
import io
import re
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from layerscope_protocol import packets
from layerscope_protocol.handshake import MAX_SELECTED
from layerscope_server import exports
from layerscope_server.collector.commanded import Commanded
from layerscope_server.errors import InputError
from layerscope_server.query.conditions import Condition
from layerscope_server.query.selection import Selection
from layerscope_server.store.commands import send_command
from layerscope_server.store.folder import Store
from layerscope_server.viewer import offline, sampling
from layerscope_server.viewer.descriptions import Json, is_paused
from layerscope_server.viewer.list_order import ORDERS
from layerscope_server.viewer.listing import Listing, frozen
from layerscope_server.viewer.messages import Question, Reply
from layerscope_server.viewer.open_recordings import NotFoundError, OpenRecordings
from layerscope_server.viewer.page_json import encode
from layerscope_server.viewer.pages import Where

if TYPE_CHECKING:
    from layerscope_server.viewer.comparisons import Comparisons

_OF_PAGES = {"report", "distributions", "latency", "counters", "timeline", "find", "inference", "explain"}
_OF_PAGES |= {"work", "scatter", "lookup", "tree", "slices", "span", "costs"}
_SAVING_SECONDS = 2.0
_EXTENSIONS = {"html": ".html"} | {name: format_.extension for name, format_ in exports.FORMATS.items()}
# A folder's name may have spaces, so this takes the first slash of a word through to the last on the line.
_FOLDERS = re.compile(r"(?<![\w.])/.*/")


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _decimal(what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", text):
            raise ValueError(f"{what} of 0 or more")
        return float(text)

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return parse


_PARAMETERS: dict[str, Callable[[str], object]] = {
    "network": lambda text: int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else text,
    **dict.fromkeys(("start_ns", "end_ns", "time_ns"), _integer(-(2**62), 2**62)),
    **dict.fromkeys(("number", "offset", "part"), _integer(0, 2**53)),
    **dict.fromkeys(("id", "after"), _integer(-(2**63), 2**63 - 1)),
    "warmup": _integer(0, 999_999),
    "fail_above": _decimal("a percentage"),
    **dict.fromkeys(("peak_gflops", "peak_gbytes"), _decimal("a rate")),
    "columns": _integer(1, 2000),
    "period_ms": _integer(1, 60_000),
    "ids": lambda text: [_integer(0, 0xFFFF)(item) for item in text.split(",") if item],
    **dict.fromkeys(("backwards", "layered", "wrap", "relative"), lambda text: _one_of("0", "1")(text) == "1"),
    "by": _one_of("layer", "op", "backend", "block"),
    "percentiles": _one_of("exact", "approximate"),
    "sort": _one_of(*ORDERS),
    "action": _one_of("activate", "deactivate", "select"),
    "format": _one_of(*_EXTENSIONS),
    "where": lambda text: tuple(map(Condition.parse, filter(None, text.split("\n")))),
    **dict.fromkeys(("q", "base", "new", "key", "split"), str),
}


class Answers:
    """The API, for a store or for a selection."""

    def __init__(self, source: Store | Selection) -> None:
        self._open = OpenRecordings(source)
        self._listing = Listing(self._open)

    def answer(self, question: Question) -> Reply:
        try:
            result = self._result(question)
            return Reply(200, b"", result) if isinstance(result, Path) else Reply(200, encode(result))
        except InputError as error:
            return _refusal(404 if isinstance(error, NotFoundError) else 400, str(error))
        except (OSError, duckdb.Error) as error:
            return _refusal(503, f"the recording cannot be read just now: {str(error).splitlines()[0]}")
        except Exception:
            traceback.print_exc()
            return _refusal(500, "layerscope has a bug here; its log has the details")

    def _result(self, question: Question) -> object:
        name, recording, given = question
        if recording is None:
            return _call(self._listing.recordings, given)
        if name in _OF_PAGES:
            with self._open.pages(recording) as pages:
                return _call(getattr(pages, name), given)
        others: dict[str, Callable[..., object]] = {
            "about": self._about,
            "diff": self._diff,
            "compare": self._compare,
            "export": self._export,
            "control": self._control,
            "sampling": self._sampling,
        }
        if name not in others:
            raise NotFoundError(f"the API has no {name!r}")
        return _call(others[name], given, recording)

    def _about(self, name: str, /) -> object:
        with self._open.pages(name, fresh=True) as pages:
            about: Json = pages.about()
            only_pages = pages.selection.sources[1:] or (about["averages"] and not about["spans"])
            about["exports"] = ["html"] if only_pages else list(_EXTENSIONS)
            if not self._open.store:
                return about | frozen(pages.name, pages.selection)
            return about | {"paused": is_paused(self._open.store.recording(about["id"]), about["state"])}

    def _sampling(self, name: str, /) -> object:
        commanded = Commanded.read(self._open.recording(name)) if self._open.store else Commanded()
        if commanded.period_us is not None:
            return sampling.as_commanded(commanded)
        with self._open.pages(name, fresh=True) as pages:
            return pages.sampled()

    # These import late, as SciPy takes longer to load than a first view may.

    @functools.cached_property
    def _comparisons(self) -> "Comparisons":
        from layerscope_server.viewer.comparisons import Comparisons

        return Comparisons(self._open)

    def _diff(
        self,
        name: str,
        /,
        base: str,
        warmup: int | None = None,
        offset: int = 0,
        where: Where = (),
        split: str | None = None,
    ) -> object:
        from layerscope_server.viewer.comparisons import Asked
        from layerscope_server.viewer.diff_answers import diff_json

        return diff_json(
            self._comparisons.of(base, name, Asked(warmup, where, split), going_on=offset > 0).diff, offset
        )

    def _compare(
        self,
        name: str,
        /,
        base: str,
        new: str | None = None,
        *,
        warmup: int | None = None,
        where: Where = (),
        split: str | None = None,
        by: str = "layer",
        relative: bool = False,
        fail_above: float | None = None,
        network: int | str | None = None,
        part: int | None = None,
        offset: int = 0,
    ) -> object:
        from layerscope_server.viewer.comparisons import Asked
        from layerscope_server.viewer.diff_answers import comparison_json

        asked = Asked(warmup, where, split, by, relative, fail_above)
        comparison = self._comparisons.of(base, new or name, asked, going_on=offset > 0)
        if network is not None:
            with self._open.pages(name) as pages:
                network = pages.network_name(network)
        return comparison_json(comparison, part, network, offset)

    def _export(self, name: str, /, format: str) -> Path:
        """It is whole before it is sent, so a failure cannot pass for a short file."""
        with self._open.pages(name, fresh=True) as pages:
            if format != "html" and pages.selection.sources[1:]:
                raise InputError(f"the format {format} holds one recording: open one from the list")
            stem = re.sub(r"[^\w.-]", "_", pages.name[:80], flags=re.ASCII)
            path = Path(tempfile.mkdtemp(), f"layerscope-{stem}{_EXTENSIONS[format]}")
            try:
                with path.open("wb") as file:
                    if format == "html":
                        with io.TextIOWrapper(file, "utf-8") as text:
                            offline.write([offline.OfflineReport(pages)], text)
                    else:
                        exports.export(pages.selection, format, file)
            except BaseException:
                shutil.rmtree(path.parent)
                raise
        return path

    def _control(self, name: str, /, action: str, ids: list[int] | None = None, period_ms: int = 100) -> object:
        if len(chosen := tuple(ids or ())) > MAX_SELECTED:
            raise InputError(f"at most {MAX_SELECTED} counters can be selected")
        commands: dict[str, packets.Command] = {
            "activate": packets.ActivateTimeline(),
            "deactivate": packets.DeactivateTimeline(),
            "select": packets.PeriodicSelection(period_ms * 1000 if chosen else None, chosen),
        }
        if not self._open.store:
            raise InputError("a file has no runtime to send to")
        recording, command = self._open.recording(name), commands[action]
        send_command(self._open.store, recording, command)
        # So that the next question sees its effect. A collector whose disk is full passes it on without saving it.
        deadline = time.monotonic() + _SAVING_SECONDS
        while (saved := Commanded.read(recording)) != saved.after(command) and time.monotonic() < deadline:
            time.sleep(0.02)
        return {}


def _call(function: Callable[..., object], given: dict[str, str], *leading: object) -> object:
    wanted = dict(list(inspect.signature(function).parameters.items())[len(leading) :])
    values: dict[str, Any] = {}
    for name, text in given.items():
        if name not in wanted:
            raise InputError(f"there is no parameter {name!r} here")
        try:
            values[name] = _PARAMETERS[name](text)
        except ValueError as error:
            raise InputError(f"{name} must be {error}") from None
    for name, parameter in wanted.items():
        if name not in values and parameter.default is parameter.empty:
            raise InputError(f"the parameter {name} is needed")
    return function(*leading, **values)


def _refusal(status: int, cause: str) -> Reply:
    return Reply(status, encode({"error": _FOLDERS.sub("", cause)}))
