"""Who may ask: the API keys, the origins of web pages, and the names under which the server answers."""

import contextlib
import hashlib
import hmac
import ipaddress
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ktiree.server.refusals import RefusalError

TENANT = "ktiree.tenant"  # The key of an ASGI scope under which the digest of the request's API key is kept.


@dataclass(frozen=True)
class Access:
    """Attributes:
    api_keys: A request needs one of these, if there are any.
    origins: The web pages that may call.
    hosts: The names that `Host` may give, besides localhost and any address. "*" allows all.
    """

    api_keys: Collection[str] = ()
    origins: Collection[str] = ()
    hosts: Collection[str] = ()


class AccessControl:
    """ASGI middleware that refuses what `Access` does not allow.

    A web page may send a plain POST without asking first, so CORS's headers alone would not stop it. It can also point
    its own name at this server, after which the browser treats the two as one site. Only `Host` shows that.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._origins, self._hosts = app, access.origins, {host.lower() for host in access.hosts}
        self._digests = [_digest(key.encode()) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope[TENANT] = self._tenant(scope["path"], Headers(scope=scope))
        except RefusalError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _tenant(self, path: str, headers: Headers) -> str:
        if "host" in headers and not self._answers_as(headers["host"]):
            raise RefusalError(403, f"the host {headers['host']} is not allowed; see --allow-host")
        if "origin" in headers and "*" not in self._origins and headers["origin"] not in self._origins:
            raise RefusalError(403, f"the origin {headers['origin']} is not allowed; see --allow-origin")
        if not self._digests or path == "/health":
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        given = [_digest(key.encode("latin-1")) for key in keys]
        if matches := [each for each in given for known in self._digests if hmac.compare_digest(each, known)]:
            return matches[0]
        raise RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _answers_as(self, host: str) -> bool:
        with contextlib.suppress(ValueError):
            name = (urllib.parse.urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return name in self._hosts or name.rpartition(".")[2] == "localhost" or "*" in self._hosts or _is_ip(name)
        return "*" in self._hosts


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> str:
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key).hexdigest()
