"""Downloads a bundle from the hub. Its modules are machine code, and are left there unless the user trusts them."""

from pathlib import Path

import numpy as np

from ktiree.bundles.manifest import Manifest, read_manifest
from ktiree.bundles.reader import MANIFEST_FILE, TEXT_FILE, WEIGHTS_FILE, Bundle, is_module_file
from ktiree.bundles.untrusted import check_contents
from ktiree.checkpoints.hub import HubModel
from ktiree.errors import ArgumentError, CheckpointError


def hub_manifest(model: HubModel) -> Manifest:
    """Reads and checks the manifest, and downloads the tokenizer's settings."""
    manifest = read_manifest(path := model.folder / MANIFEST_FILE)
    try:
        check_contents(manifest.contents)
    except ArgumentError as error:
        raise CheckpointError(f"{path} does not describe a valid model: {error}") from None
    model.download([model.folder / TEXT_FILE], progress=False)
    return manifest


def bundle_files(model: HubModel, manifest: Manifest, *, with_modules: bool) -> list[Path]:
    names = [name for name in manifest.files if with_modules or not is_module_file(name)]
    return [model.folder / name for name in (*names, WEIGHTS_FILE)]


def download_bundle(
    model: HubModel, weights: str | None, draft_head: object, is_trusted: bool, progress: bool
) -> Bundle:
    manifest = hub_manifest(model)
    manifest.require_options(model.name, weights, draft_head)
    model.download(bundle_files(model, manifest, with_modules=is_trusted), progress)
    bundle = Bundle(model.folder, with_modules=is_trusted)
    for name, packing in manifest.contents.packings.items():
        if packing.reordered and bundle.entries[f"{name}.columns"].view(np.uint32).max() >= packing.shape[-1]:
            raise CheckpointError(f"{model.name} is damaged: {name} takes inputs that it does not have")
    return bundle
