"""The viewer over HTTP: its files, and its API. Nothing here loads DuckDB or reads a recording."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from layerscope_server.viewer.access import Access, refusal
from layerscope_server.viewer.messages import Question, Reply
from layerscope_server.viewer.questions import Asker

_STATIC = Path(__file__).with_name("static")
_MOST_BODY_BYTES = 1 << 16


def viewer(asker: Asker, token: str | None, collector_is_silent: Callable[[], bool]) -> ASGIApp:
    async def index(_: Request) -> Response:
        if not token:
            asker.prepare()  # while the browser loads the rest
        return FileResponse(_STATIC / "index.html")

    async def read(request: Request) -> Response:
        name, recording = request.path_params.get("name", "about"), request.path_params.get("recording")
        if name == "control":
            return refusal(405, "control takes POST")
        response = _response(await asker.ask(Question(name, recording, dict(request.query_params))))
        if collector_is_silent():  # its recordings still count as live, since it holds their locks
            response.headers["Layerscope-Collector"] = "silent"
        return response

    async def control(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MOST_BODY_BYTES:
                return refusal(413, f"the body may have {_MOST_BODY_BYTES} bytes")
        try:
            given = {name: _as_text(value) for name, value in json.loads(body).items()}
        except (ValueError, AttributeError, RecursionError):
            return refusal(400, "the body must be a JSON object")
        return _response(await asker.ask(Question("control", request.path_params["recording"], given)))

    access = Access(token)
    routes = [
        Route("/", index),
        Route("/api/session", access.session, methods=["GET", "POST"]),
        Route("/api/recordings", read),
        Route("/api/recordings/{recording}", read),
        Route("/api/recordings/{recording}/control", control, methods=["POST"]),
        Route("/api/recordings/{recording}/{name}", read),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    return access.guard(Router(routes, redirect_slashes=False))


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _response(reply: Reply) -> Response:
    if not (path := reply.download):
        return Response(reply.body, reply.status, media_type="application/json")
    file = path.open("rb")
    headers = {"Content-Disposition": f'attachment; filename="{path.name}"', "Content-Length": str(path.stat().st_size)}
    path.unlink()
    path.parent.rmdir()
    return StreamingResponse(_chunks(file), headers=headers, media_type="application/octet-stream")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk
