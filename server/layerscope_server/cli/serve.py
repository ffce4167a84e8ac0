"""`layerscope serve`"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerscope_server.cli import service_options as options
from layerscope_server.cli.options import archive_option, collector_options, require_server_extra
from layerscope_server.errors import InputError

if TYPE_CHECKING:
    import socket
    import ssl

    from layerscope_server.store.folder import Store

_DEFAULT_HTTP = "127.0.0.1:7318"


@click.command("serve")
@collector_options("127.0.0.1:7317 and [::1]:7317")
@click.option(
    "--http",
    metavar="HOST:PORT|off",
    help=f"Where to serve the viewer, /healthz and /metrics. By default, {_DEFAULT_HTTP}.",
)
@options.token_options
@click.option(
    "--require-token", is_flag=True, help="Have the viewer and /metrics ask for it on loopback too, as behind a proxy."
)
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without a token.")
@click.option("--tls-cert", type=options.existing_file, help="Speak TLS on --listen, with this PEM certificate chain.")
@click.option("--tls-key", type=options.existing_file, help="Its private key, if that is in another file.")
@options.tag_option("Tag every recording; may be repeated.")
@options.retention_options
@archive_option("--archive", "Copy recordings there as they grow, and remove only what is there.")
@click.option(
    "--max-connections", type=click.IntRange(1), default=2000, show_default=True, metavar="N", help="Runtimes at once."
)
@click.option(
    "--handshake-timeout",
    type=click.IntRange(1, 3600),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="For a TCP peer to introduce itself.",
)
@options.log_format_option
def command(listen: tuple[str, ...], armnn: bool, store: "Store", log_format: str, **given: Any) -> int:
    """Collect from runtimes until stopped.

    Closing on Arm NN can kill its application, so Ctrl-C waits for it to exit. A second Ctrl-C does not.
    """
    require_server_extra()
    from layerscope_server.collector.listeners import format_address, is_loopback, listening
    from layerscope_server.collector.running import run_until_signal
    from layerscope_server.collector.service import Collector
    from layerscope_server.collector.settings import Admission, Settings
    from layerscope_server.logs import log, logging_to_stderr

    token = options.read_token(given["token"], given["token_file"])
    if given["require_token"] and not token:
        raise click.UsageError("--require-token needs --token or --token-file.")
    admission = Admission(
        counter_period_us=given["counter_period"] * 1000,
        tags=given["tags"],
        token=token,
        tls=_tls_context(given["tls_cert"], given["tls_key"]),
        max_connections=given["max_connections"],
        handshake_seconds=given["handshake_timeout"],
    )
    archive = str(given["archive"]) if given["archive"] else None
    limits = {"max_bytes": given["max_size"], "max_seconds": given["max_age"]}
    settings = Settings(store, admission, archive=archive, log_format=log_format, **limits)
    refusal = (
        None if token or given["insecure"] else "beyond loopback, give --token or --token-file, or else --insecure"
    )
    with logging_to_stderr(log_format), contextlib.ExitStack() as stack:
        listeners = stack.enter_context(listening(listen, armnn=armnn, beyond_loopback=refusal))
        http = _listen_http(stack, given["http"], refusal)
        store.create()
        if token and not admission.tls and not all(map(is_loopback, listeners)):
            log.warning("without --tls-cert, the token and the recordings cross the network in the clear")
        asks_for_token = given["require_token"] or not all(map(is_loopback, http))
        if token and http and not asks_for_token:
            log.warning("on loopback, the viewer and /metrics do not ask for the token; --require-token makes them")
        web = {"token": token if asks_for_token else None}
        return run_until_signal(
            lambda: Collector(listeners, settings, http=http, web_settings=web),
            listeners,
            *(f"serving http://{format_address(listener.getsockname())}/" for listener in http),
            f"recording to {store.path}" + (f", and archiving to {archive}" if archive else ""),
        )


def _listen_http(stack: contextlib.ExitStack, address: str | None, refusal: str | None) -> "list[socket.socket]":
    from layerscope_server.collector.listeners import listening
    from layerscope_server.logs import log

    if address == "off":
        return []
    try:
        return stack.enter_context(listening([address or _DEFAULT_HTTP], armnn=False, beyond_loopback=refusal))
    except InputError as error:
        if address:
            raise
        log.warning("%s; give --http another address for the viewer", error)
        return []


def _tls_context(certificate: Path | None, key: Path | None) -> "ssl.SSLContext | None":
    import ssl

    if not certificate:
        if key:
            raise click.UsageError("--tls-key needs --tls-cert.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # OpenSSL would otherwise prompt for one
    except ssl.SSLError as error:
        files = " and ".join(str(path) for path in (certificate, key) if path)
        raise InputError(f"{files}: expected a PEM certificate and its unencrypted key ({error})") from None
    return context
