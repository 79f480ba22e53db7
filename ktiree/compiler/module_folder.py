"""A folder of operator modules that `ktiree compile` writes, and that `KTIREE_MODULES` names."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ktiree.compiler import bitcode, templates, toolchain
from ktiree.compiler.operators import MAX_COMPILERS, OPERATOR_MODULES
from ktiree.compiler.source import read_source
from ktiree.compiler.tuning import targets_to_compile
from ktiree.errors import ArgumentError, Error
from ktiree.tables.targets import TARGETS, Target, choose_target, named_target, runnable_targets
from ktiree.utils.files import content_hash, expanded, file_checksum, written_atomically
from ktiree.utils.threads import thread_pool
from ktiree.version import __version__

_LISTING, _KEPT_C = "modules.json", "ukernels"


def compile_into(folder: Path, targets: Sequence[Target], *, keep_sources: bool, edited: Path | None = None) -> None:
    """Compiles into a subfolder per target, leaving other targets alone. `edited` is a folder of kept sources."""
    is_in_place = edited is not None and edited.resolve() == folder.resolve()
    if keep_sources and not is_in_place:
        _require_no_edits(folder, targets)

    def build_microkernels(target: Target, work: Path) -> Path:
        c = edited / target.label / _KEPT_C if edited else bitcode.MICROKERNELS
        if keep_sources and not is_in_place:
            shutil.copytree(c, folder / target.label / _KEPT_C, dirs_exist_ok=True)
        if _c_checksum(c) == _c_checksum(bitcode.MICROKERNELS):
            return bitcode.build_bitcode(target)
        bitcode.compile_edited(c, target, output := work / f"{target.label}.bc")
        return output

    def compile_one(target: Target, name: str, microkernels: Path) -> str:
        output, kept = folder / target.label / f"{name}.vmfb", edited and edited / target.label / f"{name}.mlir"
        mlir = read_source(kept).text if kept else templates.render(name, target)
        assembly = output.with_suffix(".s") if keep_sources or is_in_place else None
        toolchain.compile_module(
            mlir, target, output, assembly=assembly, name=str(kept or name), own_bitcode=microkernels
        )
        if keep_sources and not is_in_place:
            output.with_suffix(".mlir").write_text(mlir, encoding="utf-8")
        return file_checksum(output)

    try:
        with tempfile.TemporaryDirectory() as work, thread_pool(MAX_COMPILERS) as pool:
            built = {target: pool.submit(build_microkernels, target, Path(work)) for target in targets}
            jobs = {
                target: {
                    name: pool.submit(compile_one, target, name, built[target].result()) for name in OPERATOR_MODULES
                }
                for target in targets
            }
            for target, modules in jobs.items():
                listing = {
                    "format_version": 1,
                    "built_by": _versions(),
                    "sources": _sources(target),
                    "cpu": target.tuning,
                    "kept": _listing(folder, target).get("kept", {}),
                }
                checksums = {name: job.result() for name, job in modules.items()}
                if keep_sources and not is_in_place:
                    listing["kept"] = {name: content_hash(templates.render(name, target)) for name in OPERATOR_MODULES}
                    listing["kept"][_KEPT_C] = _c_checksum(bitcode.MICROKERNELS)
                with written_atomically(folder / target.label / _LISTING) as partial:
                    partial.write_text(json.dumps(listing | {"modules": checksums}, indent=1))
    except OSError as error:
        raise Error(f"cannot write the modules in {folder}: {error.strerror}") from None


def kept_targets(folder: Path, names: Sequence[str], cpu: str | None) -> list[Target]:
    """Returns the targets to rebuild from kept sources: by default all in the folder, each for its original CPU."""
    held = {target.label: target for target in TARGETS if _kept_checksums(folder, target)}
    if not held:
        raise ArgumentError(f"{folder} has no kept sources; write some with: ktiree compile --keep-sources -o {folder}")
    chosen = []
    for target in targets_to_compile(names or list(held), cpu):
        if target.label not in held:
            raise ArgumentError(f"{folder} has no sources for {target.label}, only for {', '.join(held)}")
        listing = _listing(folder, target)
        # Sources from another version may use other calling conventions.
        if listing.get("sources") != _sources(target):
            raise ArgumentError(
                f"the sources in {folder / target.label} are not those of {_versions()}; "
                "keep new ones in another folder, and make your changes there"
            )
        chosen.append(dataclasses.replace(target, tuning=target.tuning or listing.get("cpu")))
    return chosen


def choose_modules(name: str | None) -> tuple[Target, str, dict[str, Path]]:
    """Returns the result of `choose_target`, limited to `KTIREE_MODULES` if set, and that folder's checked modules."""
    target, reason = choose_target(name)
    if not (given := os.environ.get("KTIREE_MODULES")):
        return target, reason, {}
    folder = expanded(given)
    held = sorted(path.parent.name for path in folder.glob(f"*/{_LISTING}"))
    is_named = named_target(name)
    remedy = f"run: ktiree compile --target {target.label} -o {folder}"
    usable = [each for each in ([target] if is_named else runnable_targets()) if each.label in held]
    if not usable:
        others = f", only for {', '.join(held)}" if held else ""
        raise ArgumentError(
            f"KTIREE_MODULES has no modules for {target.name if is_named else 'this CPU'}{others}; {remedy}"
        )
    path = folder / usable[0].label / _LISTING
    try:
        listing = json.loads(path.read_text())
        if listing["sources"] != _sources(usable[0]):
            raise Error(f"{path.parent} is outdated (from {listing['built_by']}, for {_versions()}); {remedy}")
        modules = {module: path.with_name(f"{module}.vmfb") for module in OPERATOR_MODULES}
        # A damaged module can crash the process.
        if damaged := [file for module, file in modules.items() if file_checksum(file) != listing["modules"][module]]:
            raise Error(f"{damaged[0]} is damaged: it fails its checksum; {remedy}")
        target = dataclasses.replace(usable[0], tuning=listing["cpu"] and str(listing["cpu"]))
    except (OSError, ValueError, LookupError, TypeError):
        raise Error(f"{path} is damaged; {remedy}") from None
    return target, reason if is_named else "the best in KTIREE_MODULES", modules


def _listing(folder: Path, target: Target) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / target.label / _LISTING).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def _kept_checksums(folder: Path, target: Target) -> dict[str, str]:
    paths = {name: folder / target.label / f"{name}.mlir" for name in OPERATOR_MODULES}
    checksums = {name: content_hash(path.read_bytes()) for name, path in paths.items() if path.is_file()}
    return checksums | {_KEPT_C: _c_checksum(c)} if (c := folder / target.label / _KEPT_C).is_dir() else checksums


def _c_checksum(folder: Path) -> str:
    return content_hash(*(path.read_bytes() for path in sorted(folder.rglob("*.[ch]"))))


def _require_no_edits(folder: Path, targets: Sequence[Target]) -> None:
    """Raises if kept sources were edited. A folder whose listing has no checksums of them passes."""
    for target in targets:
        if (kept := _listing(folder, target).get("kept")) and kept != _kept_checksums(folder, target):
            raise ArgumentError(
                f"the sources in {folder / target.label} were edited, and would be lost; "
                f"to compile them, run: ktiree compile {folder} -o {folder}"
            )


def _versions() -> str:
    return f"ktiree {__version__} with IREE {toolchain.iree_version()}"


def _sources(target: Target) -> str:
    return content_hash(templates.sources_hash(), toolchain.toolchain_hash(dataclasses.replace(target, tuning=None)))
