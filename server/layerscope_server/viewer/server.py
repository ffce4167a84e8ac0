"""The web server. A collector runs it as `python -m layerscope_server.viewer.server`, on sockets that it has bound."""

import json
import logging
import queue
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import hypercorn
import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from layerscope_server.child import child_process
from layerscope_server.logs import log
from layerscope_server.store.folder import Store
from layerscope_server.viewer.monitoring import Monitoring
from layerscope_server.viewer.questions import Asker
from layerscope_server.viewer.routes import viewer


async def serve_viewer(
    source: object,
    descriptors: Sequence[int],
    token: str | None,
    until: Callable[[], Awaitable[None]],
    monitoring: Monitoring | None = None,
    *,
    eager: bool = False,
) -> None:
    """`source` is a `Store` or a `Selection`. The sockets are closed at the end.

    `eager` starts the query process without waiting for a viewer.
    """
    config = hypercorn.Config()
    config.bind = [f"fd://{descriptor}" for descriptor in descriptors]
    config.errorlog = log.getChild("web")
    config.errorlog.setLevel(logging.WARNING)
    config.graceful_timeout = 0
    async with trio.open_nursery() as nursery:
        asker = Asker(source, nursery)
        if eager:
            asker.prepare()
        routes, is_silent = (monitoring.routes, monitoring.is_silent) if monitoring else ([], lambda: False)
        application: Any = Starlette(routes=[*routes, Mount("", viewer(asker, token, is_silent))])
        await hypercorn.trio.serve(application, config, shutdown_trigger=until)
        nursery.cancel_scope.cancel()


async def serve(settings: dict[str, Any], lines: "queue.SimpleQueue[str | None]") -> None:
    monitoring = Monitoring(settings["token"])

    async def follow_the_collector() -> None:
        while line := await trio.to_thread.run_sync(lines.get, abandon_on_cancel=True):
            monitoring.update(json.loads(line))

    store = Store(Path(settings["store"]))
    await serve_viewer(store, settings["descriptors"], settings["token"], follow_the_collector, monitoring)


if __name__ == "__main__":
    with child_process() as arguments:
        trio.run(serve, *arguments)
