"""Servers on free ports of the loopback address: in a thread, or as the command in a process of its own."""

import contextlib
import re
import subprocess
import sys
import threading
import time

from ktiree.server import listening
from ktiree.server.access import Access
from ktiree.server.app import application
from ktiree.server.service import Service


@contextlib.contextmanager
def in_thread(model, *, most_requests=256, defaults=None, **access):
    """Gives its URL."""
    server = listening.http_server(application(Service(model, "tiny", most_requests, defaults), Access(**access)))
    with listening.bound_socket("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listening.url_of(listener)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextlib.contextmanager
def in_process(*arguments, missing=(), prelude="pass", **options):
    """Gives the process and its URL. `missing` modules cannot be imported, and the code `prelude` runs first."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({list(missing)}))"
    command = [sys.executable, "-c", f"{hiding}; {prelude}; from ktiree.cli.main import main; main()"]
    with subprocess.Popen(
        [*command, "serve", *map(str, arguments), "--port", "0"], stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving .* at (\S+)/v1", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, found[1]
        finally:
            process.kill()


def eventually(condition):
    """Waits for another thread, without timing it."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
