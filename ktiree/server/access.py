"""Who may ask: the API key, and the origins of web pages."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ktiree.server.refusals import RefusalError


class AccessControl:
    """ASGI middleware. A page may send a plain POST without asking first, so CORS's headers alone would not stop it."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._digest = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> RefusalError | None:
        if "origin" in headers and "*" not in self._origins and headers["origin"] not in self._origins:
            return RefusalError(403, f"the origin {headers['origin']} is not allowed; see --allow-origin")
        if self._digest is None or path == "/health":
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        matches = [hmac.compare_digest(_digest(key.encode("latin-1")), self._digest) for key in keys]
        return None if any(matches) else RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key).digest()
