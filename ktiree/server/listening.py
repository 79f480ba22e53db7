"""Binds the server's socket and runs uvicorn on it."""

import ipaddress
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from ktiree.errors import ArgumentError
from ktiree.server.connections import IDLE_SECONDS, HttpServer, Listener


def bound_socket(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound but not yet listening, so that it refuses connections while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = Listener(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise ArgumentError(
            f"cannot listen on {host}, port {port}: {reason}; choose another --host or --port"
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: ASGIApp) -> uvicorn.Server:
    options = uvicorn.Config(
        app,
        loop="asyncio",  # uvloop would not call the listener's `accept`.
        lifespan="off",
        ws="none",
        log_config=None,  # uvicorn's warnings then go to our log.
        log_level="warning",
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
    )
    return HttpServer(options)


def serve_until_signalled(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, then lets running requests finish. A second Ctrl-C does not wait for them."""
    server = http_server(app)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn re-raises the signal at exit, which is no failure.
        signal.signal(number, server.handle_exit)
    server.run([listener])
