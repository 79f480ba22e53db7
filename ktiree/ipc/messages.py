"""Short messages between the processes of one user. They use abstract sockets, which leave nothing behind."""

import errno
import os
import socket
import struct
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ktiree.errors import ArgumentError, Error
from ktiree.ipc.shared_memory import checked_name
from ktiree.runtime import arrays
from ktiree.runtime.closing import Closing
from ktiree.utils import arguments

_MAX_NUMBERS = 50_000  # What fits in a socket's default buffer.
_CREDENTIALS = struct.Struct("iII")
_SEND_SECONDS = 60


class Tokens(NamedTuple):
    tokens: list[int]
    finished: bool


class LayerReady(NamedTuple):
    layer: int
    spans: list[list[int]]  # Per sequence: its index in the batch, its cached tokens, and its new tokens.


class _Channel(Closing):
    def __init__(self, name: str, *, receives: bool = False) -> None:
        self._name, self._receives = checked_name(name), receives
        self._address = f"\0ktiree-{os.getuid()}-{type(self).__name__[:5]}-{name}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_SEND_SECONDS)
        if receives:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            try:
                self._socket.bind(self._address)
            except OSError:
                self._socket.close()
                raise ArgumentError(f"the queue {name!r} has a receiver already") from None

    def close(self) -> None:
        self._socket.close()

    def _send(self, head: int, numbers: Any) -> None:
        if numbers.size > _MAX_NUMBERS or ((narrow := numbers.astype(np.int32)) != numbers).any():
            raise ArgumentError(f"a message holds up to {_MAX_NUMBERS} numbers of 32 bits")
        try:
            self._socket.sendto(struct.pack("i", head) + narrow.tobytes(), self._address)
        except OSError as error:
            reason = "it has no receiver" if error.errno == errno.ECONNREFUSED else self._describe(error)
            raise Error(f"cannot send to the queue {self._name!r}: {reason}") from None

    def _receive(self, timeout: float | None) -> list[int] | None:
        if not self._receives:
            raise ArgumentError("only the end that was opened with receives=True can receive")
        deadline = None if timeout is None else time.monotonic() + arguments.real("timeout", timeout, 0, 1e9)
        while True:
            try:
                self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 0))
                data, extras, _, _ = self._socket.recvmsg(4 + 4 * _MAX_NUMBERS, socket.CMSG_SPACE(_CREDENTIALS.size))
            except (TimeoutError, BlockingIOError):
                return None
            except OSError as error:
                raise Error(f"cannot receive from the queue {self._name!r}: {self._describe(error)}") from None
            # Anyone can write to an abstract socket.
            if _CREDENTIALS.unpack(extras[0][2])[1] == os.getuid() and data and len(data) % 4 == 0:
                return list(np.frombuffer(data, np.int32).tolist())

    def _describe(self, error: OSError) -> str:
        return "it is closed" if self._socket.fileno() < 0 else error.strerror or "its receiver is not reading"


class TokenQueue(_Channel):
    """A queue with any number of senders and one receiver. A sender blocks while the queue is full."""

    def send(self, tokens: Any, *, finished: bool = False) -> None:
        self._send(bool(finished), arrays.integers("tokens", tokens, "N"))

    def receive(self, timeout: float | None = None) -> Tokens | None:
        """Returns the next message, or None after `timeout` seconds."""
        numbers = self._receive(timeout)
        return None if numbers is None else Tokens(numbers[1:], bool(numbers[0]))


class LayerSignals(_Channel):
    """Tells another process that a layer's keys and values are stored. Sending happens on a background thread."""

    def __init__(self, name: str, *, receives: bool = False) -> None:
        super().__init__(name, receives=receives)
        self._sender = ThreadPoolExecutor(1)
        self._sending: list[Future[None]] = []

    def send(self, layer: int, spans: Any) -> None:
        """Queues a signal. If sending fails, a later `send` or `close` raises the error."""
        message = arguments.integer("layer", layer, 0), arrays.integers("spans", spans, "N", 3).copy()
        if self._socket.fileno() < 0:
            raise Error(f"cannot send to the queue {self._name!r}: it is closed")
        self._raise_failure()
        self._sending.append(self._sender.submit(self._send, *message))

    def receive(self, timeout: float | None = None) -> LayerReady | None:
        """Returns the next signal, or None after `timeout` seconds."""
        if (numbers := self._receive(timeout)) is None:
            return None
        return LayerReady(numbers[0], [numbers[i : i + 3] for i in range(1, len(numbers), 3)])

    def close(self) -> None:
        self._sender.shutdown()
        super().close()
        self._raise_failure()

    def _raise_failure(self) -> None:
        while self._sending and self._sending[0].done():
            self._sending.pop(0).result()
