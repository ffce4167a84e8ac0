"""Who may use the viewer, and the headers that keep its pages to themselves."""

import hashlib
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_OTHER_NAME = (
    "this viewer asks for no token, so open it as localhost or by IP address; for another name, as behind a proxy, "
    "give `layerscope serve` a token and --require-token, or `layerscope view` a token"
)
_HOST_CHANGED = "the Host header is not the page's own address: a proxy must pass it on, with its port"


def has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), token.encode())


def refusal(status: int, cause: str) -> Response:
    return JSONResponse({"error": cause}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class Access:
    """Decides who may use the viewer: by token, cookie and host name."""

    def __init__(self, token: str | None) -> None:
        self._token = token
        # The cookie opens the viewer only: unlike the token, it lets nobody send recordings.
        self._cookie = hmac.new((token or "").encode(), b"layerscope viewer", hashlib.sha256).hexdigest()
        name = socket.gethostname().lower()
        self._names = {"localhost", name, f"{name}.local"}

    def guard(self, application: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    MutableHeaders(scope=message).update(_HEADERS)
                await send(message)

            if scope["type"] == "http":
                await (self._objection(Request(scope)) or application)(scope, receive, with_headers)
            else:
                await send({"type": "websocket.close"})

        return guarded

    async def session(self, request: Request) -> Response:
        """Says whether the browser is signed in. With the token, it signs it in."""
        if self._token and has_token(request, self._token):
            response = JSONResponse({"signed_in": True})
            secure = request.headers.get("origin", "").startswith("https:")
            response.set_cookie(_cookie_name(request), self._cookie, httponly=True, samesite="strict", secure=secure)
            return response
        return JSONResponse({"signed_in": self._is_signed_in(request)})

    def _objection(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", "").lower(), request.scope["path"]
        # A site can point its own name at this machine. It would not have the token, but without one it needs none.
        if not self._token and not self._is_this_machine(host):
            return refusal(421, _OTHER_NAME)
        if not path.startswith("/api/"):
            return None
        origin = request.headers.get("origin", f"http://{host}").lower()
        site = request.headers.get("sec-fetch-site", "none")
        if origin not in (f"http://{host}", f"https://{host}") or site not in ("same-origin", "none"):
            return refusal(
                403, _HOST_CHANGED if site == "same-origin" else "only the viewer's own pages may use its API"
            )
        if path != "/api/session" and not self._is_signed_in(request):
            return refusal(401, "send the token, as Authorization: Bearer TOKEN")
        return None

    def _is_signed_in(self, request: Request) -> bool:
        cookie = request.cookies.get(_cookie_name(request), "").encode(errors="replace")
        return not self._token or has_token(request, self._token) or hmac.compare_digest(cookie, self._cookie.encode())

    def _is_this_machine(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, and each collector has a token of its own."""
    return "layerscope-" + hashlib.sha256(request.headers.get("host", "").encode()).hexdigest()[:8]
