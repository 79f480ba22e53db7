"""Downloads checkpoints from the Hugging Face hub."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ktiree.checkpoints.family import read_config
from ktiree.checkpoints.gguf import files as gguf_files
from ktiree.checkpoints.safetensors.files import INDEX_FILE, SINGLE_FILE, Wanted, shard_names
from ktiree.checkpoints.safetensors.quantization import OLDER_FILES
from ktiree.checkpoints.safetensors.vocabulary import TEXT_FILES
from ktiree.errors import CheckpointError
from ktiree.progress import Report, progress_bar

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")  # After a colon, which of its GGUF files.
_SMALL_FILES = [*TEXT_FILES, *OLDER_FILES, "config.json", INDEX_FILE]


def download(hub_id: str, tag: str | None, wanted: Wanted | None, progress: bool) -> Path:
    """Returns a GGUF file, or a folder that has at least the safetensors files with wanted tensors."""
    import huggingface_hub

    with _explained(hub_id):
        silent = _forwarding_bar(lambda done, total: None)
        folder = Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=_SMALL_FILES, tqdm_class=silent))
    if tag or not (folder / "config.json").exists():
        names = gguf_files.shard_names(_gguf_name(hub_id, tag, folder))
        result = folder / names[0]
    else:
        if wanted is None:
            read_config(folder)  # A model that cannot run is refused before its weights are fetched.
        names = shard_names(folder / INDEX_FILE, wanted or bool) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
        result = folder
    # One by one and on this thread: Ctrl-C would have to wait for snapshot_download's threads to finish.
    for number, name in enumerate(names, 1):
        if not (folder / name).exists():
            label = "Downloading" if len(names) == 1 else f"Downloading {number}/{len(names)}"
            with progress_bar(label, shown=progress) as report, _explained(hub_id):
                huggingface_hub.hf_hub_download(hub_id, name, revision=folder.name, tqdm_class=_forwarding_bar(report))
    return result


def _gguf_name(hub_id: str, tag: str | None, folder: Path) -> str:
    import huggingface_hub

    try:
        names = huggingface_hub.list_repo_files(hub_id, revision=folder.name)
    except Exception:  # Without the hub, what has been downloaded will do.
        names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    ending = re.compile(rf"(^|[-._/]){re.escape(tag or '')}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    if name := gguf_files.only_model(hub_id, filter(ending.search, names) if tag else names):
        return name
    raise CheckpointError(
        f"{hub_id} has no GGUF file for {tag}" if tag else f"{hub_id} has no config.json or GGUF file"
    )


def _forwarding_bar(report: Report) -> Any:
    """A class for the hub client's progress bars, which reports instead of drawing."""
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
def _explained(hub_id: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{hub_id} is not a folder, nor a hub model that you can read; check its name") from None
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(
            f"{hub_id} lacks its safetensors files; for a GGUF file, add its type, as in :Q4_K_M"
        ) from None
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id} is not a folder, and downloading it failed: {reason}") from error
