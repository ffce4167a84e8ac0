"""`layerscope explain`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.answering import answer_options, opened
from layerscope_server.cli.options import give_way_to, source_argument, store_option
from layerscope_server.sources.finding import find_source

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("explain")
@source_argument
@click.option(
    "--slowest", type=click.IntRange(1, 100), default=3, metavar="N", help="Explain this many. By default, 3."
)
@click.option("--inference", type=int, metavar="NUMBER", help="Explain this one instead. A network's first is 1.")
@click.option(
    "--warmup", type=click.IntRange(0), default=0, metavar="N", help="Leave out each network's first N inferences."
)
@answer_options
@store_option
def command(
    source: str,
    slowest: int,
    inference: int | None,
    warmup: int,
    network: str | None,
    format_: str,
    output: Path | None,
    store: "Store",
) -> None:
    """Show why the slow inferences were slow.

    SOURCE is a recording's id or the start of it, `latest` (the default), a capture file or a profile file.
    """
    found = find_source(store, source)
    give_way_to(found)
    from layerscope_server.cli.output import check_output, open_source
    from layerscope_server.explain import outline as explain_outline
    from layerscope_server.explain.compute import explain
    from layerscope_server.render import answer as answers

    check_output(output, found)
    with open_source(found) as snapshot:
        explanation = explain(snapshot, network=network, inference=inference, slowest=slowest, warmup=warmup)
    with opened(output) as file:
        answers.write(explanation, explain_outline.outline(explanation), format_, file)
