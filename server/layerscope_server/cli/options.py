"""The options and arguments that several commands share."""

import contextlib
import gc
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

from layerscope_server.archive.location import parse_location
from layerscope_server.errors import InputError
from layerscope_server.priority import NICENESS
from layerscope_server.text import printable

if TYPE_CHECKING:
    from layerscope_server.sources.finding import Source
    from layerscope_server.store.folder import Store

_NEEDED_TO_COLLECT = ("duckdb", "hypercorn", "numpy", "prometheus_client", "pyarrow", "rich", "starlette", "xopen")
SERVER_EXTRA = {*_NEEDED_TO_COLLECT, "backports", "google", "opentelemetry", "scipy", "urllib3"}
"""The packages that it brings."""
_EXTENSIONS = {".md": "markdown", **{f".{name}": name for name in ("json", "csv", "html", "parquet")}}
_Command = TypeVar("_Command", bound=Callable[..., Any])


def _open_store(path: Path | None) -> "Store":
    import platformdirs

    from layerscope_server.store.folder import Store

    return Store((path or platformdirs.user_data_path("layerscope")).expanduser().absolute())


store_option = click.option(
    "--store",
    envvar="LAYERSCOPE_STORE",
    show_envvar=True,
    type=click.Path(file_okay=False, path_type=Path),
    callback=lambda _context, _parameter, path: _open_store(path),
    help="The folder of recordings. By default, in your data directory.",
)


def complete_recording(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    items = [CompletionItem("latest")]
    with contextlib.suppress(InputError, OSError):
        store = context.params.get("store")
        found, _damaged = (store if hasattr(store, "listing") else _open_store(None)).listing()  # type: ignore[union-attr]
        items += [CompletionItem(r.id, help=printable(manifest.process)) for r, manifest in found]
    return [item for item in items if item.value.startswith(start)]


def complete_source(context: click.Context, parameter: click.Parameter, start: str) -> list[CompletionItem]:
    return complete_recording(context, parameter, start) or [CompletionItem(start, type="file")]


source_argument = click.argument("source", default="latest", shell_complete=complete_source)


def give_way_to(*sources: "Source") -> None:
    """Arm NN throws, or loses packets, if it or its reader waits for a core. Call this before heavy imports."""
    from layerscope_server.store.recording import Recording

    manifests = (source.manifest() for source in sources if isinstance(source, Recording))
    if any(manifest.ending is None and manifest.is_local for manifest in manifests):
        os.nice(max(0, NICENESS - os.nice(0)))


def collect_garbage_seldom() -> None:
    """Thousands of summaries make millions of objects and no circles. Searching them took a third of the time."""
    gc.set_threshold(1_000_000)


def combined(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    is_eager=True,  # for --format, which goes by it
    help="Write to this file. By default, to standard output.",
)


def output_options(*formats: str) -> Callable[[_Command], _Command]:
    """--format and -o."""

    def choose(context: click.Context, _: click.Parameter, given: str | None) -> str:
        suffix = output.suffix.lower() if (output := context.params.get("output")) else ""
        chosen = given or _EXTENSIONS.get(suffix, "table")
        if chosen not in formats:
            raise click.UsageError(f"This command cannot write {suffix}: its formats are {', '.join(formats)}.")
        return chosen

    help_text = "By default, by FILE's extension, or else a table."
    return combined(
        click.option("--format", "format_", type=click.Choice(formats), callback=choose, help=help_text), output_option
    )


counter_period_option = click.option(
    "--counter-period",
    type=click.IntRange(0, 60_000),
    default=100,
    metavar="MS",
    help="Sample counters this often, or never for 0. By default, 100.",
)


def collector_options(default_address: str) -> Callable[[_Command], _Command]:
    return combined(
        click.option(
            "--listen",
            multiple=True,
            metavar="HOST:PORT",
            help=f"Where to accept TCP; may be repeated. By default, {default_address}.",
        ),
        click.option("--armnn/--no-armnn", default=True, help="Whether to take Arm NN's socket. By default, yes."),
        counter_period_option,
        store_option,
    )


def require_server_extra() -> None:
    """For the commands that would otherwise find out only after a runtime had connected."""
    for name in _NEEDED_TO_COLLECT:
        if not importlib.util.find_spec(name):
            raise ModuleNotFoundError(name=name)


def archive_option(name: str, help_text: str, *, required: bool = False) -> Callable[[_Command], _Command]:
    """Gives a `Location`. Every command that takes an archive shares one variable."""
    return click.option(
        name,
        "archive",
        metavar="URL",
        required=required,
        envvar="LAYERSCOPE_ARCHIVE",
        show_envvar=True,
        callback=lambda _context, _parameter, url: None if url is None else parse_location(url),
        help=f"{help_text} It is s3://BUCKET/PREFIX or file:///FOLDER.",
    )
