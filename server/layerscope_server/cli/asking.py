"""Lets a command that only reads start again, when damage that stopped it has been dealt with."""

import functools
from typing import Any

import click

from layerscope_server.sources.retrying import with_another_try


def allow_another_try(command: click.Command) -> None:
    callback = command.callback
    assert callback

    def repeating(**parameters: Any) -> Any:
        return with_another_try(functools.partial(callback, **parameters))

    command.callback = repeating
