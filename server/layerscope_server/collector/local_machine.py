"""What a runtime on this host runs on, for one that does not say."""

import trio

from layerscope import machine
from layerscope_server.store.manifest import Manifest


async def note_this_machine(manifest: Manifest) -> None:
    """It reads a dozen small files, for which the other connections cannot wait."""
    pid = int(manifest.peer.split()[2])  # by the socket's word, and 0 for a peer in another container
    facts = await trio.to_thread.run_sync(machine.describe, pid)
    manifest.machine = facts if pid else facts | {"cores": None}
