"""`layerscope prune`"""

from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli.options import archive_option, store_option
from layerscope_server.cli.output import say
from layerscope_server.cli.service_options import retention_options
from layerscope_server.errors import InputError
from layerscope_server.text import size

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("prune")
@retention_options
@archive_option("--archive", "Remove only what this archive has.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@store_option
def command(max_size: int | None, max_age: int | None, archive: Location | None, dry_run: bool, store: "Store") -> int:
    """Remove the oldest data from the store.

    Long recordings, live ones too, lose their oldest segments first.
    """
    if max_size is None and max_age is None:
        raise click.UsageError("Give --max-size, --max-age or both.")
    from layerscope_server.archive.retention import ask_archive
    from layerscope_server.store.pruning import carry_out, everything, plan

    released = ask_archive(store, archive) if archive else everything
    for problem in _damage_in(store):
        say(f"warning: {problem}")
    cuts, failed = plan(store, max_size, max_age, released), False
    for cut in cuts:
        try:
            if dry_run or carry_out(store, cut, released):
                click.echo(f"{'Would remove' if dry_run else 'Removed'} {cut}")
        except InputError as error:
            say(f"Cannot remove {cut}: {error}")
            failed = True
    if not cuts:
        click.echo(f"There is nothing to remove{' that the archive has' if archive else ''}.", err=True)
    if max_size is not None and not dry_run and (held := sum(r.disk_size() for r in store.everything())) > max_size:
        say(f"The store still holds {size(held)}, which is over the limit.")
        failed |= bool(_damage_in(store))
    return int(failed)


def _damage_in(store: "Store") -> list[str]:
    from layerscope_server.store.missing import losses

    found, unreadable = store.listing()
    return [*map(str, unreadable.values()), *filter(None, (losses(*pair) for pair in found))]
