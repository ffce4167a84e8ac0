"""`layerscope calibrate`"""

from pathlib import Path

import click

from layerscope_server.cli.options import output_options
from layerscope_server.cli.output import check_output, say, write_answers
from layerscope_server.errors import InputError
from layerscope_server.text import plural


@click.command("calibrate")
@click.option(
    "--threads",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="Measure with this many. May be repeated. By default: 1, the physical cores, and all usable cores.",
)
@output_options("table", "json", "markdown")
def command(threads: tuple[int, ...], format_: str, output: Path | None) -> None:
    """Measure this machine's matrix rate and memory bandwidth.

    The result is saved, and recordings from this machine carry it, for `report --efficiency`.
    """
    from layerscope import machine
    from layerscope_server.calibration import calibrating
    from layerscope_server.calibration.outline import Calibrated, Row, present

    check_output(output)
    counts, most = sorted(set(threads)) or calibrating.likely_threads(), calibrating.usable_threads()
    if counts[-1] > most:
        raise InputError(f"--threads {counts[-1]} is more than the {plural(most, 'core')} that this process may use")
    if calibrating.is_busy(counts[-1]):
        say("warning: other programs are using the cores, so the figures may be too low")
    runtimes, size = calibrating.installed(), calibrating.working_set()
    found = calibrating.calibrate(counts, runtimes, size, lambda text: say(f"warning: {text}"))
    rows = [Row(threads=count, device=None, **rates._asdict()) for count, rates in found.by_threads.items()]
    rows += [Row(threads=None, device=name, **rates._asdict()) for name, rates in found.devices.items()]
    calibrated = Calibrated(
        cpu=machine.processor()[0],
        cores=machine.usable_cores(),
        runtimes=[calibrating.RUNTIMES[name] for name in runtimes],
        working_set_bytes=size,
        peaks=rows,
        path=str(calibrating.save(found)),
    )
    write_answers([present(calibrated)], format_, output)
