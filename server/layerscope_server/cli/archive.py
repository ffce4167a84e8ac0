"""`layerscope archive`"""

import math
import shlex
import threading
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli.options import archive_option, complete_recording, store_option
from layerscope_server.cli.output import progress_bar, say
from layerscope_server.errors import InputError
from layerscope_server.text import plural

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("archive")
@click.argument("names", metavar="[RECORDING]...", nargs=-1, shell_complete=complete_recording)
@archive_option("--to", "The archive.", required=True)
@click.option("--summarise", is_flag=True, help="Copy nothing, but add the summaries that the archive lacks.")
@store_option
def command(names: tuple[str, ...], archive: Location, summarise: bool, store: "Store") -> None:
    """Copy recordings to an object store or a shared folder.

    Without a RECORDING it copies them all, but for what the archive already has. Of a live recording it copies the
    sealed segments. S3 takes the usual AWS credentials, and AWS_ENDPOINT_URL.
    """
    from layerscope_server.archive.opening import open_storage
    from layerscope_server.archive.storage import StorageError, in_parallel
    from layerscope_server.archive.writer import Archiver, Sent
    from layerscope_server.store.indexing import index_next, recover
    from layerscope_server.store.recording import Recording
    from layerscope_server.upkeep import archiving

    if summarise:
        return _summarise(archive, names)
    recordings = list(dict.fromkeys(map(store.find, names))) if names else store.everything()
    if not recordings:
        return say(f"There are no recordings in {store.path}. Try: layerscope demo")
    archiver, indexing = Archiver(open_storage(archive)), threading.Lock()
    unreadable = store.listing()[1]

    def send(recording: Recording) -> Sent | str:
        if recording in unreadable:
            return f"cannot archive {recording.id}: {unreadable[recording]}"
        try:
            with indexing:  # one at a time, for memory's sake
                recover(recording)
                while index_next(recording):
                    pass
            return archiving.send(archiver, recording)
        except StorageError:
            raise
        except (InputError, OSError) as error:
            return f"cannot archive {recording.id}: {error}" if recording.manifest_path.exists() else Sent()

    failures, changed, live = [], 0, 0
    with progress_bar("Archiving") as progress:
        for done, (recording, sent) in enumerate(zip(recordings, in_parallel(send, recordings), strict=True), 1):
            progress(done, len(recordings))
            if isinstance(sent, str):
                failures.append(sent)
                continue
            live += recording.path.exists() and archiver.confirmed(recording) != math.inf
            if sent.bytes:
                changed += 1
                click.echo(f"{recording.id}: archived {sent}")
    rest = len(recordings) - changed - len(failures)
    say(f"Archived {plural(changed, 'recording')}" + (f"; {rest:,} had nothing new." if rest else "."))
    if live:
        say(f"{plural(live, 'recording')} still running: the open segment follows once it is sealed, within 5 minutes.")
    for failure in failures[:-1]:
        say(f"layerscope: {failure}")
    if failures:
        raise InputError(failures[-1])
    say(f"Next: layerscope fleet --from {shlex.quote(str(archive))}")


def _summarise(archive: Location, names: tuple[str, ...]) -> None:
    from layerscope_server.archive.reader import find_archived
    from layerscope_server.sources.terms import Terms
    from layerscope_server.upkeep.archiving import summarise_archived

    sources = [find_archived(f"{archive}/{name}") for name in names] or Terms.parse().in_archive(archive)
    made = 0
    with progress_bar("Summarising") as progress:
        for done, source in enumerate(sources, 1):
            made += summarise_archived(source)
            progress(done, len(sources))
    say(f"Summarised {plural(made, 'piece')}, in {plural(len(sources), 'recording')}.")
