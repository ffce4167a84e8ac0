"""`layerscope relay`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerscope_server.cli import service_options as options
from layerscope_server.cli.options import counter_period_option
from layerscope_server.errors import InputError

if TYPE_CHECKING:
    from layerscope_server.relay.forwarder import Upstream


@click.command("relay")
@click.option("--to", required=True, metavar="[tls://]HOST:PORT", help="The collector.")
@click.option("--tls-ca", type=options.existing_file, help="Trust these PEM certificates, and not the system's.")
@options.token_options
@options.tag_option("Tag every recording; may be repeated.")
@click.option("--spool", type=click.Path(file_okay=False, path_type=Path), help="By default, in your state directory.")
@click.option(
    "--spool-size",
    type=options.size_type(1_000_000),
    default="256MB",
    show_default=True,
    help="Beyond this, recordings get gaps.",
)
@counter_period_option
@options.log_format_option
def command(to: str, tls_ca: Path | None, spool: Path | None, spool_size: int, log_format: str, **given: Any) -> int:
    """On a device, forward Arm NN to a collector.

    It answers Arm NN at once, and spools while the collector is away. Ctrl-C waits for Arm NN to exit, as
    closing on it can kill its application.
    """
    import platformdirs

    from layerscope_server.collector.listeners import listen_for_armnn
    from layerscope_server.collector.running import run_until_signal
    from layerscope_server.collector.settings import Admission
    from layerscope_server.logs import logging_to_stderr
    from layerscope_server.relay.service import Relay, claim_spool_folder

    upstream = _upstream(to, tls_ca, options.read_token(given["token"], given["token_file"]))
    admission = Admission(counter_period_us=given["counter_period"] * 1000, tags=given["tags"])
    folder = (spool or platformdirs.user_state_path("layerscope") / "spool").expanduser().absolute()
    with logging_to_stderr(log_format), listen_for_armnn() as listener, claim_spool_folder(folder):
        return run_until_signal(
            lambda: Relay([listener], admission, upstream, folder, spool_size),
            [listener],
            f"forwarding to {to}, through {folder}",
        )


def _upstream(to: str, tls_ca: Path | None, token: str | None) -> "Upstream":
    import ssl

    from layerscope_protocol.addresses import parse_tcp_address
    from layerscope_server.relay.forwarder import Upstream

    try:
        address = parse_tcp_address(to)
    except ValueError:
        raise InputError(f"{to!r} is not a collector's address: write HOST:PORT, or tls://HOST:PORT") from None
    if tls_ca and not address.tls:
        raise InputError(f"--tls-ca is set, but {to} is not TLS: write tls://{to}")
    try:
        tls = ssl.create_default_context(cafile=tls_ca) if address.tls else None
    except ssl.SSLError as error:
        raise InputError(f"{tls_ca}: expected PEM certificates ({error})") from None
    return Upstream(address.host, address.port, tls, token or "")
