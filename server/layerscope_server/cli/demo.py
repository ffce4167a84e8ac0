"""`layerscope demo`"""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli import record
from layerscope_server.cli.options import store_option
from layerscope_server.cli.report import report_options
from layerscope_server.cli.selecting import Flags

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("demo")
@report_options
@store_option
@click.pass_context
def command(context: click.Context, format_: str, output: Path | None, flags: Flags, store: "Store") -> int:
    """Record a small network, and report on it."""
    program = [sys.executable, "-P", str(Path(__file__).parents[1] / "demo_network.py")]
    options = {"format_": format_, "output": output, "store": store, **dataclasses.asdict(flags)}
    status: int = context.invoke(record.command, program=program, listen=(), armnn=False, **options)
    return status
