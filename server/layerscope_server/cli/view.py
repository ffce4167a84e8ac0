"""`layerscope view`"""

import contextlib
import sys
from typing import TYPE_CHECKING

import click

from layerscope_server.cli import service_options
from layerscope_server.cli.options import complete_recording, require_server_extra, store_option
from layerscope_server.errors import InputError
from layerscope_server.sources.finding import find_source

if TYPE_CHECKING:
    import socket
    from pathlib import Path

    from layerscope_server.store.folder import Store

_DEFAULT_HTTP = "127.0.0.1:7319"


@click.command("view")
@click.argument("source", required=False, shell_complete=complete_recording)
@click.option("--http", metavar="HOST:PORT", help=f"Where to serve. By default, {_DEFAULT_HTTP} or else a free port.")
@click.option("--open/--no-open", "open_", default=None, help="Whether to open a browser. By default, from a terminal.")
@service_options.token_options
@store_option
def command(
    source: str | None,
    http: str | None,
    open_: bool | None,
    token: str | None,
    token_file: "Path | None",
    store: "Store",
) -> None:
    """Show the store, or one SOURCE, in the browser.

    SOURCE is a recording's id or the start of it, `latest`, a capture file or a profile file.
    """
    require_server_extra()
    from layerscope_server.collector.listeners import format_address, is_loopback
    from layerscope_server.logs import logging_to_stderr
    from layerscope_server.store.recording import Recording

    token = service_options.read_token(token, token_file)
    found = None if source is None else find_source(store, source)
    with logging_to_stderr("text"), contextlib.ExitStack() as stack:
        listeners = _listen(stack, http, None if token else "beyond loopback, give --token or --token-file")
        shown: object = store
        if found is None:
            store.recordings()  # refuses a store of another format
            page = ""
        elif isinstance(found, Recording) and found == store.recording(found.id):
            page = f"#/r/{found.id}"
        else:
            from layerscope_server.cli.output import open_source

            shown, page = stack.enter_context(open_source(found)), "#/r/file"
        url = f"http://{format_address(listeners[0].getsockname())}/{page}"
        if token and not all(map(is_loopback, listeners)):
            click.echo("warning: the token and the recordings cross the network in the clear", err=True)
        _serve(shown, listeners, token, url, browse=sys.stderr.isatty() if open_ is None else open_)


def _listen(stack: contextlib.ExitStack, address: str | None, refusal: str | None) -> "list[socket.socket]":
    from layerscope_server.collector.listeners import listening

    if not address:
        with contextlib.suppress(InputError):
            return stack.enter_context(listening([_DEFAULT_HTTP], armnn=False))
    return stack.enter_context(listening([address or "127.0.0.1:0"], armnn=False, beyond_loopback=refusal))


def _serve(shown: object, listeners: "list[socket.socket]", token: str | None, url: str, *, browse: bool) -> None:
    import signal
    import threading
    import webbrowser

    import trio

    from layerscope_server.viewer.server import serve_viewer

    async def signalled() -> None:
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hang_up) as signals:
            click.echo(f"serving {url} until Ctrl-C", err=True)
            if browse:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            await anext(signals)

    descriptors = [listener.detach() for listener in listeners]
    trio.run(lambda: serve_viewer(shown, descriptors, token, signalled, eager=True))
