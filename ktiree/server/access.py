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

from ktiree.server.page import PAGE_PATHS
from ktiree.server.refusals import RefusalError

TENANT = "ktiree.tenant"  # The key of an ASGI scope under which the digest of the request's API key is kept.


@dataclass(frozen=True)
class Access:
    """Attributes:
    api_keys: A request needs one of these, if there are any.
    origins: The web pages that may call, besides the server's own.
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
        raise RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_origin(self, headers: Headers) -> None:
        origin = headers["origin"]
        if "*" in self._origins or origin in self._origins:
            return
        if not _is_same_origin(headers):
            raise RefusalError(403, f"the origin {origin} is not allowed; see --allow-origin")
        # A page that points its own name at this server is same-origin too, and "*" among the hosts lets it in.
        # Such a page has no key, and its name is not one that the server was given.
        if not self._digests and not self._is_own_name(origin.partition("://")[2]):
            raise RefusalError(
                403, f"the origin {origin} is not allowed; give its name to --allow-host, or set --api-key"
            )

    def _answers_as(self, host: str) -> bool:
        return "*" in self._hosts or self._is_own_name(host)

    def _is_own_name(self, host: str) -> bool:
        """Returns whether the host was listed by name, or is one that no stranger's DNS can point here."""
        with contextlib.suppress(ValueError):
            name = (urllib.parse.urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return name in self._hosts or name.rpartition(".")[2] == "localhost" or _is_ip(name)
        return False


def _is_same_origin(headers: Headers) -> bool:
    """Returns whether the page that sent a request came from the address that it calls.

    Browsers send `Sec-Fetch-Site` only to localhost and over HTTPS. It stays right when a proxy rewrites `Host`.
    """
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return "host" in headers and headers["origin"] in (f"http://{headers['host']}", f"https://{headers['host']}")


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> str:
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key).hexdigest()
