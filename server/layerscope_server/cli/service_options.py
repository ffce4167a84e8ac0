"""The options of the commands that run as services."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from layerscope_protocol.tags import parse_tags
from layerscope_server.cli.options import combined

# A bare number is refused: `--max-size 20`, taken as bytes, would empty the store.
_BYTES = {f"{p}b": 1000**n for n, p in enumerate(("", "k", "m", "g", "t"))}
_BYTES |= {f"{p}ib": 1024**n for n, p in enumerate("kmgt", 1)}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class Quantity(click.ParamType[int]):
    """A number with a unit, as a whole number of the smallest."""

    def __init__(self, name: str, units: dict[str, int], example: str, least: int = 0) -> None:
        self.name, self._units, self._example, self._least = name, units, example, least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([a-z/]*)", str(value).strip().lower(), re.ASCII)
        if not found or found[2] not in self._units:
            self.fail(f"{value!r} is not like {self._example}.", param, ctx)
        if (amount := round(float(found[1]) * self._units[found[2]])) < self._least:
            self.fail(f"{value!r} is too small.", param, ctx)
        return amount


def size_type(least: int = 0) -> Quantity:
    return Quantity("size", _BYTES, "500MB or 20GB", least)


def _tags(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    try:
        return parse_tags(",".join(given))
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


class _TagList(click.types.StringParamType):
    envvar_list_splitter = ","


def tag_option(help_text: str, envvar: str | None = "LAYERSCOPE_TAGS") -> Callable[[Any], Any]:
    return click.option(
        "--tag",
        "tags",
        multiple=True,
        type=_TagList(),
        metavar="KEY=VALUE",
        envvar=envvar,
        callback=_tags,
        help=help_text,
    )


existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)

token_options = combined(
    click.option("--token", help="The shared secret. Other users can see a command line, so prefer the next."),
    click.option("--token-file", type=existing_file, help="A file that holds the token."),
)

retention_options = combined(
    click.option("--max-size", type=size_type(), help="Remove the oldest data beyond this, such as 20GB."),
    click.option(
        "--max-age", type=Quantity("age", _SECONDS, "12h or 30d"), help="Remove data older than this, such as 30d."
    ),
)

log_format_option = click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)


def read_token(token: str | None, token_file: Path | None) -> str | None:
    if token is not None and token_file:
        raise click.UsageError("Give --token or --token-file, not both.")
    if token_file:
        token = token_file.read_text("utf-8-sig", "replace")
    if token is not None and not re.fullmatch(r"[ -~]{1,1000}", token := token.strip()):
        raise click.UsageError("The token must be one line of 1 to 1000 printable ASCII characters.")
    return token
