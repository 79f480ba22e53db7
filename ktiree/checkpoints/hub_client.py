"""Calls the Hugging Face hub's client, explains its errors, and reads parts of files that are not downloaded."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from ktiree.errors import Error, HubError
from ktiree.utils.files import cache_folder, has_home
from ktiree.utils.progress import Report

_PARTIAL_CONTENT = 206


def client() -> Any:
    if not has_home() and "HF_HOME" not in os.environ:  # The client would make a folder named "~".
        os.environ["HF_HOME"] = str(cache_folder() / "huggingface")
    import huggingface_hub.errors
    import huggingface_hub.utils

    return huggingface_hub


class RemoteFile:
    """A file on the hub.

    Attributes:
        etag: The hash of its content, by which the hub's cache names it too.
    """

    def __init__(self, hub_id: str, commit: str, name: str) -> None:
        self._hub_id, self._url = hub_id, client().hf_hub_url(hub_id, name, revision=commit)
        self._redirected: str | None = None
        with explained(hub_id):
            metadata = client().get_hf_file_metadata(self._url)
            self.size, self.etag = int(metadata.size), str(metadata.etag)

    def fetch(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        hub, headers = client(), {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        options = {"follow_redirects": True, "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with explained(self._hub_id):
            # The hub limits the rate of requests. The storage that it redirects to does not, but its links expire.
            response = self._redirected and hub.utils.http_backoff("GET", self._redirected, headers=headers, **options)
            if not response or response.status_code != _PARTIAL_CONTENT:
                headers |= hub.utils.build_hf_headers()
                response = hub.utils.http_backoff("GET", self._url, headers=headers, **options)
                hub.utils.hf_raise_for_status(response)
                self._redirected = str(response.url) if response.history else None
            if len(response.content) != size:
                raise ValueError(f"the server sent {len(response.content):,} bytes for a range of {size:,}")
            return bytes(response.content)

    def stream(self, buffer_bytes: int) -> io.BufferedReader:
        """Returns a reader from the file's start."""
        return io.BufferedReader(_Ranges(self), buffer_bytes)


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._at)
        buffer[:size] = self._file.fetch(self._at, size)
        self._at += size
        return size


def forwarding_bar(report: Report) -> Any:
    """Returns a tqdm class for the hub client, which calls `report` instead of drawing a bar."""
    from tqdm import tqdm

    class ForwardingBar(tqdm):  # type: ignore[misc]
        furthest = 0.0  # The client may keep two bars for a file: bytes received, and bytes written.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "mininterval": 3600})

        def update(self, n: float | None = 1) -> None:
            super().update(n or 0)
            ForwardingBar.furthest = max(ForwardingBar.furthest, self.n)
            if self.total:
                report(ForwardingBar.furthest, self.total)

    return ForwardingBar


@contextlib.contextmanager
def explained(hub_id: str, revision: str | None = None) -> Iterator[None]:
    errors = client().errors
    try:
        yield
    except (Error, ImportError):
        raise
    except errors.RevisionNotFoundError:
        raise HubError(f"{hub_id} has no revision {revision}; name a branch, a tag or a commit") from None
    except errors.GatedRepoError:
        raise HubError(f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise HubError(f"{hub_id} is not a folder, nor a hub model that you can read; check its name") from None
    except errors.RemoteEntryNotFoundError:
        raise HubError(f"{hub_id} lacks some of its weights; for a GGUF file, add its type, as in :Q4_K_M") from None
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        reason = str(error).strip().partition("\n")[0]
        raise HubError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from error
