"""A model hub on this machine, for the real client in a command's own process."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse
import uuid
from collections import Counter


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def downloaded(home):
    return sorted(path.name for path in home.glob("hub/*/snapshots/*/*") if path.suffix in (".safetensors", ".gguf"))


@contextlib.contextmanager
def serving(revisions, home, on_range=None):
    """Serves a folder for each revision of owner/name. Gives a client's environment, and the files asked for.

    As on the real hub, a range is redirected to a link that expires. `on_range` is told the size of each.
    """
    folders = revisions | {_digest(name.encode()): folder for name, folder in revisions.items()}
    commits = {folder: _digest(name.encode()) for name, folder in revisions.items()}
    fetched, uses = [], Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            match = re.fullmatch(r"(?:/api/models)?/owner/name(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
            if not match:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            if not (folder := folders.get(match[2] or "main")):
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            if match[1] == "tree":
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                    for name, data in files.items()
                ]
                return self.reply(200, json.dumps(tree).encode())
            if match[1] != "resolve":
                info = {"id": "owner/name", "sha": commits[folder], "siblings": [{"rfilename": name} for name in files]}
                return self.reply(200, json.dumps(info).encode())
            if match[3] not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            fetched.append(match[3])
            data, headers = files[match[3]], {"ETag": _digest(files[match[3]]), "X-Repo-Commit": commits[folder]}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                if "?" not in self.path:
                    return self.reply(302, b"", {"Location": f"{self.path}?link={uuid.uuid4()}"})
                uses[self.path] += 1
                if uses[self.path] > 5:
                    return self.reply(403, b"")
                if on_range:
                    on_range(int(wanted[2]) + 1 - int(wanted[1]))
                return self.reply(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
            return self.reply(200, data, headers)

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # The client wanted only a header.
                self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        try:
            yield {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own, fetched
        finally:
            server.shutdown()
