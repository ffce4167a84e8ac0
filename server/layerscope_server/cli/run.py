"""`layerscope run`"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.options import require_server_extra, store_option
from layerscope_server.cli.output import check_output, opened, progress_bar, say
from layerscope_server.cli.report import report_options, write_reports
from layerscope_server.cli.selecting import Flags
from layerscope_server.errors import InputError

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


def _assignments(_: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} is not {parameter.metavar}.")
    return {name: setting for name, _, setting in (value.partition("=") for value in values)}


@click.command("run", context_settings={"default_map": {"warmup": 5}})
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=50, show_default=True, help="How many runs to count.")
@click.option("--dim", multiple=True, metavar="NAME=SIZE", callback=_assignments, help="Size a named dimension.")
@click.option("--shape", multiple=True, metavar="INPUT=1x3x224x224", callback=_assignments, help="Shape an input.")
@click.option("--input", "files", multiple=True, metavar="INPUT=FILE.npy", callback=_assignments, help="Give an input.")
@click.option("--provider", multiple=True, metavar="NAME", help="An execution provider, such as cuda. By default, cpu.")
@click.option("--threads", type=click.IntRange(1, 1024), help="Threads for one node. By default, one for each core.")
@report_options
@store_option
def command(
    model: Path,
    runs: int,
    dim: dict[str, str],
    shape: dict[str, str],
    files: dict[str, str],
    provider: Sequence[str],
    threads: int | None,
    format_: str,
    output: Path | None,
    flags: Flags,
    store: "Store",
) -> None:
    """Run an ONNX model on made-up inputs, and report on it.

    It runs 5 more times first, unless --warmup says otherwise. --dim, --shape, --input and --provider may be repeated.
    """
    require_server_extra()
    import layerscope
    from layerscope_server.store.importing import import_capture
    from layerscope_server.upkeep.summaries import summarise

    try:
        from layerscope_server.onnx_model import Model
    except ModuleNotFoundError as error:
        raise InputError(f"this command needs {error.name}: `pip install onnxruntime`") from None

    check_output(output, [model])
    store.create()
    with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
        capture = Path(scratch, "capture.bin")
        with layerscope.connect(capture, on_full="block") as client, progress_bar("Running") as progress:
            if not capture.exists():
                raise InputError("nothing can be recorded while LAYERSCOPE_DISABLE is set")
            loaded = Model(model, provider, threads, flags.warmup or 0, runs, client)
            loaded.run(loaded.make_inputs(dim, shape, files, say), progress)
            client.close(timeout=float("inf"))
        recording = import_capture(store, capture, made_here=model.name)
    summarise(recording)
    with opened([recording]) as snapshots:
        write_reports([snapshots], flags, format_, output)
    say(f"See it again with: layerscope report {recording.id} --warmup {flags.warmup}")
