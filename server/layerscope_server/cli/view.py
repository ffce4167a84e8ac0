"""`layerscope view`"""

import contextlib
import sys
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting, service_options
from layerscope_server.cli.options import complete_recording, require_server_extra, store_option
from layerscope_server.cli.output import opened
from layerscope_server.errors import InputError
from layerscope_server.sources.finding import Source, find_sources
from layerscope_server.viewer.messages import FILE, MERGED

if TYPE_CHECKING:
    import socket
    from pathlib import Path

    from layerscope_server.store.folder import Store

_DEFAULT_HTTP = "127.0.0.1:7319"
_MOST_RECORDINGS = 200  # the chart reads every inference of each


@click.command("view", epilog=selecting.SOURCE_HELP)
@click.argument("source", required=False, shell_complete=complete_recording)
@click.option("--http", metavar="HOST:PORT", help=f"Where to serve. By default, {_DEFAULT_HTTP} or else a free port.")
@click.option("--open/--no-open", "open_", default=None, help="Whether to open a browser. By default, from a terminal.")
@selecting.flags_options(*selecting.SELECTING, "by", "percentiles")
@selecting.from_option
@service_options.token_options
@store_option
def command(
    source: str | None,
    http: str | None,
    open_: bool | None,
    flags: selecting.Flags,
    archive: Location | None,
    token: str | None,
    token_file: "Path | None",
    store: "Store",
) -> None:
    """Show the store, or a SOURCE, in the browser.

    Several sources are shown added up, and each alone.
    """
    require_server_extra()
    from layerscope_server.collector.listeners import format_address, is_loopback
    from layerscope_server.logs import logging_to_stderr

    token = service_options.read_token(token, token_file)
    if source is None and flags != selecting.Flags():
        raise click.UsageError("Give a SOURCE to select from, such as latest.")
    sources = [] if source is None else find_sources(store, source, archive)
    if len(sources) > _MOST_RECORDINGS:
        raise InputError(f"{source} is {len(sources):,} recordings, and the viewer takes {_MOST_RECORDINGS}")
    with logging_to_stderr("text"), contextlib.ExitStack() as stack:
        listeners = _listen(stack, http, None if token else "beyond loopback, give --token or --token-file")
        shown, page = _what_to_show(stack, store, sources, flags)
        url = f"http://{format_address(listeners[0].getsockname())}/{page}"
        if token and not all(map(is_loopback, listeners)):
            click.echo("warning: the token and the recordings cross the network in the clear", err=True)
        _serve(shown, listeners, token, url, browse=sys.stderr.isatty() if open_ is None else open_)


def _what_to_show(
    stack: contextlib.ExitStack, store: "Store", sources: list[Source], flags: selecting.Flags
) -> tuple[object, str]:
    """The store or a selection, and the page to open. What the page can change goes in its URL."""
    from layerscope_server.store.recording import Recording

    if not sources:
        store.recordings()  # refuses a store of another format
        return store, ""
    settings = {name: getattr(flags, name) for name in ("network", "warmup", "by", "percentiles", "split")}
    given = {name: value for name, value in settings.items() if value != getattr(selecting.Flags(), name)}
    query = urlencode(given | ({"where": "\n".join(map(str, flags.where))} if flags.where else {}))
    query = query and f"?{query}"
    fixed = selecting.Flags(since=flags.since, until=flags.until, inferences=flags.inferences)
    if len(sources) == 1 and isinstance(sources[0], Recording) and fixed == selecting.Flags():
        return store, f"#/r/{sources[0].id}{query}"
    return fixed.selection(stack.enter_context(opened(sources))), f"#/r/{MERGED if sources[1:] else FILE}{query}"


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
