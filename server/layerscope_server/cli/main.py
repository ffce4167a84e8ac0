"""The `layerscope` program: its commands, and the one place where errors become a line and a status."""

import importlib
import io
import os
import signal
import sys

import click

from layerscope_server.cli.asking import allow_another_try
from layerscope_server.cli.options import SERVER_EXTRA
from layerscope_server.errors import InputError
from layerscope_server.start_up import leave_pandas_out
from layerscope_server.text import printable

_COMMANDS = (
    *("demo", "run", "record", "serve", "relay", "calibrate", "sdk"),
    *("list_", "report", "diff", "explain", "export", "sql", "top", "view", "dump"),
    *("import_", "rm", "prune", "control", "archive", "fleet"),
)
_ONLY_READING = "report", "diff", "explain", "export", "sql", "fleet"


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted or context.resilient_parsing:
        return
    import layerscope
    from layerscope.kernels import SPAN_KERNEL, use_compiled
    from layerscope_server.timeline import kernel

    ingest = "compiled" if kernel.COMPILED else "Python"
    span = "compiled" if use_compiled(SPAN_KERNEL) else "Python"
    click.echo(f"layerscope {layerscope.__version__} (ingest kernel: {ingest}, span kernel: {span})")
    context.exit()


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order in which one meets them."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        """A reader that has seen enough, like `head`, is no failure. Click would exit with 1."""
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return status


@click.group(
    cls=_Group,
    commands=[importlib.import_module(f"layerscope_server.cli.{name}").command for name in _COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `layerscope demo`, then try `layerscope record -- YOUR_PROGRAM`.",
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and which kernels are in use.",
)
def layerscope_command() -> None:
    """Show where inference time goes, layer by layer."""


for _name in _ONLY_READING:
    allow_another_try(layerscope_command.commands[_name])


def _name_environment_variables() -> None:
    """A service's options are LAYERSCOPE_OPTION. Other commands have their own, as in LAYERSCOPE_REPORT_FORMAT."""
    for name, command in layerscope_command.commands.items():
        prefix = "layerscope" if name in ("serve", "relay", "prune") else f"layerscope_{name}"
        for option in command.params:
            if isinstance(option, click.Option) and not option.envvar:
                option.envvar = f"{prefix}_{max(option.opts, key=len).lstrip('-')}".replace("-", "_").upper()


def main() -> None:
    leave_pandas_out()
    _name_environment_variables()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_run())


def _run() -> int:
    try:
        status = layerscope_command.main(prog_name="layerscope", standalone_mode=False)
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "layerscope"
        cause = f"{' '.join(error.format_message().split())} See `{where} --help`."
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in SERVER_EXTRA:
            raise
        cause = f"this command needs {error.name}: install the server extra, as in `pip install '.[server]'`"
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except InputError as error:
        cause = str(error)
    click.echo(f"layerscope: {printable(cause)}", err=True)
    return 2
