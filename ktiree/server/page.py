"""Serves the chat page's files."""

from importlib import resources

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = ("page.css", "icon.svg", "chat.js", "api.js", "attachments.js", "markdown.js")
_FILES = {"/": "index.html"} | {f"/static/{name}": name for name in _ASSETS}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser then refuses to parse any string as HTML.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # After an upgrade, old scripts must not meet a new page.
}

PAGE_PATHS = frozenset(_FILES)


def page_routes() -> list[Route]:
    """Returns a route for each of the page's files. No request can name any other file."""
    return [_file_route(path, name) for path, name in _FILES.items()]


def _file_route(path: str, name: str) -> Route:
    content = (resources.files("ktiree.server") / "static" / name).read_bytes()

    async def respond(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    return Route(path, respond)
