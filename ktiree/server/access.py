"""Access control by API key, by the origin of a web page, and by the Host header."""

import contextlib
import hashlib
import hmac
import ipaddress
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ktiree.server.page import PAGE_PATHS
from ktiree.server.refusals import ApiError

TENANT = "ktiree.tenant"  # The key of an ASGI scope under which the digest of the request's API key is kept.


@dataclass(frozen=True)
class Access:
    """The clients that may call the server."""

    api_keys: Collection[str] = ()  # If there are any, a request needs one of them.
    origins: Collection[str] = ()  # The web origins that may call, besides the server's own.
    hosts: Collection[str] = ()  # The names allowed in `Host`, besides localhost and IP addresses. "*" allows all.


class AccessControl:
    """ASGI middleware that refuses what `Access` does not allow.

    A web page may send a plain POST without a preflight request, so CORS headers alone would not stop it. With DNS
    rebinding it can also point its own name at this server and so become same-origin. Only `Host` reveals that.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._origins, self._hosts = app, access.origins, {host.lower() for host in access.hosts}
        self._digests = [_digest(key.encode()) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope[TENANT] = self._tenant(scope["path"], Headers(scope=scope))
        except ApiError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _tenant(self, path: str, headers: Headers) -> str:
        if "host" in headers and "*" not in self._hosts and not self._is_own_name(headers["host"]):
            raise ApiError(403, f"the host {headers['host']} is not allowed; see --allow-host")
        if path in PAGE_PATHS:  # These files hold no secret, and the page must load to ask for a key.
            return ""
        if "origin" in headers:
            self._check_origin(headers)
        if not self._digests or path == "/health":
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        given = [_digest(key.encode("latin-1")) for key in keys]
        if matches := [each for each in given for known in self._digests if hmac.compare_digest(each, known)]:
            return matches[0]
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_origin(self, headers: Headers) -> None:
        origin = headers["origin"]
        if "*" in self._origins or origin in self._origins:
            return
        if not _is_same_origin(headers):
            raise ApiError(403, f"the origin {origin} is not allowed; see --allow-origin")
        # With "*" among the hosts, a page can become same-origin by DNS rebinding.
        # Such a page has no key, and its name is not one that the server was given.
        if not self._digests and not self._is_own_name(origin.partition("://")[2]):
            raise ApiError(403, f"the origin {origin} is not allowed; give its name to --allow-host, or set --api-key")

    def _is_own_name(self, host: str) -> bool:
        """Tells whether a host is in the allowed list, or is localhost or an IP address, which DNS cannot rebind."""
        with contextlib.suppress(ValueError):
            name = (urllib.parse.urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name not in self._hosts and name.rpartition(".")[2] != "localhost":
                ipaddress.ip_address(name)  # Raises ValueError for any other name.
            return True
        return False


def _is_same_origin(headers: Headers) -> bool:
    """Tells whether the page that sent a request came from the address that it calls.

    Browsers send `Sec-Fetch-Site` only to localhost and over HTTPS. It stays right when a proxy rewrites `Host`.
    """
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return "host" in headers and headers["origin"] in (f"http://{headers['host']}", f"https://{headers['host']}")


def _digest(key: bytes) -> str:
    """Hashes a key to a fixed length, so that the time of a comparison does not reveal the key's length."""
    return hashlib.sha256(key).hexdigest()
