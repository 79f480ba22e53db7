"""Finds what a user's name for a model stands for: a bundle or a checkpoint, on disk or on the hub."""

from pathlib import Path

from ktiree.bundles.disk_cache import current_bundle, last_bundle
from ktiree.bundles.downloading import is_downloaded, packed_bytes, ready_to_pack
from ktiree.bundles.hub_bundles import download_bundle
from ktiree.bundles.reader import WEIGHTS_FILE, Bundle, find_bundle
from ktiree.bundles.sources import Source, bundle_source, checkpoint_source
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.hub import HubModel, full_name
from ktiree.checkpoints.source import locate, preview
from ktiree.errors import Error, HubError
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import check_format
from ktiree.utils.files import free_bytes, size_text


def find_model(
    source: object, weights: str | None, revision: str | None, draft_head: object = None, *, progress: bool
) -> Bundle | Checkpoint | HubModel:
    """Finds a model without downloading its weights. A `HubModel` is a bundle on the hub.

    If the hub fails, what was packed from it earlier stands in.
    """
    check_format(weights)
    if bundle := find_bundle(source, revision):
        bundle.manifest.require_options(bundle.folder, weights, draft_head)
        return bundle
    try:
        if isinstance(found := locate(source, revision), HubModel) and found.is_bundle:
            return found
        checkpoint = preview(found)
        if checkpoint.hub:
            checkpoint.heads_beside, checkpoint.towers_beside  # noqa: B018 (this fetches their headers)
    except HubError:
        if bundle := last_bundle(full_name(str(source), revision), weights, progress):
            return bundle
        raise
    checkpoint.named_head = None if draft_head is None else preview(locate(draft_head))
    return checkpoint


def open_model(
    source: object,
    weights: str | None,
    revision: str | None = None,
    draft_head: object = None,
    *,
    trust_bundle: bool = False,
    progress: bool,
) -> Bundle | Checkpoint:
    """As `find_model`, but downloads a bundle. Its modules are used only with `trust_bundle`."""
    found = find_model(source, weights, revision, draft_head, progress=progress)
    return download_bundle(found, weights, draft_head, trust_bundle, progress) if isinstance(found, HubModel) else found


def find_source(
    model: object,
    weights: str | None,
    execution: ExecutionContext,
    revision: str | None = None,
    draft_head: str | None = None,
    folder: Path = Path(),
) -> Source:
    """Returns what a bundle in `folder` is to be written from."""
    found = open_model(model, weights, revision, draft_head, progress=True)
    if isinstance(found, Bundle):
        found.check_weights(progress=True)
        return bundle_source(found)
    source = checkpoint_source(found, weights, execution)
    if is_downloaded(found):
        return source
    if cached := current_bundle(found, weights, None, progress=True):
        return bundle_source(cached)
    size = packed_bytes(source.contents) - sum(file.stat().st_size for file in folder.glob(WEIGHTS_FILE))
    if size > (free := free_bytes(folder)):
        raise Error(f"the bundle needs {size_text(size)} in {folder}, which has {size_text(free)} free")
    return checkpoint_source(ready_to_pack(found, folder, size, progress=True), weights, execution)
