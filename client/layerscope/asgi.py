"""An ASGI middleware that makes each HTTP request a named span. See `docs/services.md`."""

import contextlib
import functools
import os
import re
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from layerscope import _lifecycle
from layerscope._client import Client
from layerscope._shared_client import serving, shared_client
from layerscope_protocol.attributes import REQUEST, Key

__all__ = ["Middleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_NO_ROUTE = "(not found)"
_SEEN = "layerscope.recorded"
"""In a scope, so that a second middleware inside the first adds nothing."""
# W3C Trace Context: version, trace id, parent id and flags. Only a later version may have more after them.
_VERSION = rb"(?:00(?=.{53}$)|(?!00|ff)[0-9a-f]{2})"
_TRACEPARENT = re.compile(_VERSION + rb"-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


class Middleware:
    """Wraps an ASGI application. `client` defaults to one that the process shares."""

    def __init__(self, app: _App, client: Client | None = None) -> None:
        self.app, self._client = app, client
        _lifecycle.hook_uvicorn()

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        await _serve(self.app, self._client, scope, receive, send)


async def _serve(app: _App, client: Client | None, scope: _Message, receive: _Receive, send: _Send) -> None:
    if scope.get("type") != "http" or scope.get(_SEEN):
        return await app(scope, receive, send)
    scope[_SEEN] = True
    answered = False

    async def send_and_note(message: _Message) -> None:
        nonlocal answered
        kind = message.get("type")
        if kind == "http.response.start":
            answered = True
            status = int(message.get("status", 0))
            span.set(Key.ROUTE.value, _NO_ROUTE if status == 404 and "route" not in scope else _route(scope))
            span.set(Key.STATUS.value, status)
        await send(message)
        if kind == "http.response.body" and not message.get("more_body"):
            span.__exit__(None, None, None)  # The caller does not wait for a background task that follows.

    client = client or shared_client()
    with client.span(REQUEST, attributes=_identity(scope)) as span:
        token = serving.set((client, span))
        try:
            return await app(scope, receive, send_and_note)
        finally:
            with contextlib.suppress(ValueError):  # A coroutine that is collected is closed in another context.
                serving.reset(token)
            if not answered:
                span.set(Key.ROUTE.value, _route(scope))


def _identity(scope: _Message) -> dict[str, str | None]:
    """The request's id is the one that it came with, or else its trace's, or else a new one."""
    headers = {bytes(name).lower(): bytes(value) for name, value in scope.get("headers", ())}
    parent = _TRACEPARENT.fullmatch(headers.get(b"traceparent", b"").strip())
    trace = parent[1].decode() if parent else None
    request = headers.get(b"x-request-id", b"").decode("latin-1") or trace or os.urandom(8).hex()
    return {Key.REQUEST.value: request, Key.METHOD.value: scope.get("method"), Key.TRACE.value: trace}


def _route(scope: _Message) -> str:
    """Starlette and FastAPI leave the route's template in the scope. Otherwise there is only the path."""
    template = getattr(scope.get("route"), "path", None)
    return f"{scope.get('root_path', '')}{template}" if isinstance(template, str) else str(scope.get("path", ""))


def _add_to_uvicorn(config: Any) -> None:
    """For `record --auto`, whatever the application is."""
    load = config.load

    @functools.wraps(load)
    def load_and_wrap(self: Any) -> None:
        load(self)
        self.loaded_app = Middleware(self.loaded_app)

    config.load = load_and_wrap


def _add_to_starlette(application: Any) -> None:
    """For `record --auto`, whatever the server is."""
    call = application.__call__

    @functools.wraps(call)
    async def call_and_record(self: Any, scope: _Message, receive: _Receive, send: _Send) -> None:
        await _serve(functools.partial(call, self), None, scope, receive, send)

    application.__call__ = call_and_record
