"""Reads and writes the folder of a saved operator, which docs/custom-operators.md describes."""

import dataclasses
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ktiree.compiler import toolchain
from ktiree.compiler.operators import MAX_COMPILERS
from ktiree.compiler.source import OperatorSource, Source
from ktiree.compiler.user_operator import (
    Signature,
    cached_module,
    compile_operator,
    module_mlir,
    signature_of,
)
from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.tables.targets import Target
from ktiree.utils.files import content_hash, file_checksum, written_atomically
from ktiree.utils.threads import thread_pool
from ktiree.version import __version__

FORMAT_VERSION = 2  # Version 1 is the same, but never has microkernels.
# Increment this when the way that an operator takes a weight changes.
MATMUL_INTERFACE = 1
# Increment this when the matmul module's calling convention changes. A folder without this key has version 0.
EXPERTS_INTERFACE = 1
# Increment this when the lowering of an operation is corrected. A folder without this key has version 0.
LOWERING = 1
# Operations that lowering 0 may miscompile. Searching the source text for them needs no compiler.
_CORRECTED = re.compile(
    r"""\b(?:stablehlo|chlo|math)\.(?:
          (?:dynamic_)?gather | \w*scatter | sort | top_k | reduce_window | reduce_precision | \w*pow\w* | exp2 | cbrt
        | a?(?:sin|cos|tan)e? | sincos | cosine | \w*atan2 | a?sinh | a?cosh | atanh | erfc | \w*gamma | \w*zeta)\b
      | \bstablehlo\.convert\b .{0,200} f\d+>\)\ ->\ tensor<[\dx?]*i(?:8|16|32|64)>
      | \b(?:stablehlo\.|chlo\.broadcast_)add\b .{0,200} [x<]i1>
      | \barith\.(?:\w*div[su]i | rem[su]i | sh[lr][su]?i | fpto[su]i)
      | \btensor\.(?:extract|insert)\w* | \blinalg\.(?:elementwise|powf|div\w*)
      | (?<=[x<])(?:f64|ui\d+)(?=>) | TopK\b""",
    re.VERBOSE,
)
_LISTING, _SOURCE, _MICROKERNELS = "operator.json", "source.mlir", "microkernels.c"
_MAX_LISTING_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class SavedOperator:
    folder: Path
    source: OperatorSource
    signature: Signature
    formats: list[str]
    targets: list[str]
    matmul_interface: int
    built_by: dict[str, str]
    lowering: int
    experts_interface: int

    @property
    def miscompiled(self) -> str | None:
        """Returns an operation or type in the source that the ktiree which built this folder may have miscompiled."""
        found = _CORRECTED.search(self.source.mlir.text) if self.lowering < LOWERING else None
        return found[0].split()[0] if found else None

    def module_path(self, label: str, module: str) -> Path:
        return self.folder / label / f"{module}.vmfb"


def write_operator(
    folder: Path, source: OperatorSource, formats: Sequence[str], targets: Sequence[Target], *, keep_sources: bool
) -> None:
    signature = signature_of(source, targets[0])

    def build(work: Path, target: Target, module: str) -> None:
        (output := work / target.label / f"{module}.vmfb").parent.mkdir(exist_ok=True)
        if not keep_sources:
            shutil.copyfile(cached_module(source, module, target, formats), output)
            return
        output.with_suffix(".mlir").write_text(mlir := module_mlir(source, module, target, formats), encoding="utf-8")
        compile_operator(source, module, mlir, target, output, assembly=output.with_suffix(".s"))

    try:
        if folder.exists() and any(folder.iterdir()) and not (folder / _LISTING).exists():
            raise ArgumentError(f"{folder} holds other files, and was left as it is; name a new folder")
        with tempfile.TemporaryDirectory() as temporary, thread_pool(MAX_COMPILERS) as pool:
            work = Path(temporary)
            for name, code in zip((_SOURCE, _MICROKERNELS), source, strict=True):
                if code:
                    (work / name).write_bytes(code.text.encode())
            for job in [pool.submit(build, work, each, module) for each in targets for module in signature.modules]:
                job.result()
            fields = {
                "format_version": FORMAT_VERSION,
                "built_by": {"ktiree": __version__, "iree": toolchain.iree_version()},
                "matmul_interface": MATMUL_INTERFACE,
                "experts_interface": EXPERTS_INTERFACE,
                "lowering": LOWERING,
                "signature": dataclasses.asdict(signature),
                "has_microkernels": source.microkernels is not None,
                "formats": list(formats),
                "targets": [target.label for target in targets],
            }
            checked = _checked_files(fields, signature)
            fields["files"] = {name: file_checksum(work / name) for name in checked}
            made = sorted(path for path in work.rglob("*") if path.is_file())
            (work / _LISTING).write_text(json.dumps(fields | {"checksum": _checksum(fields)}, indent=1) + "\n")
            # Write the listing first, so that an incomplete folder is still recognized as an operator's.
            for path in [work / _LISTING, *made]:
                with written_atomically(folder / path.relative_to(work)) as partial:
                    shutil.copyfile(path, partial)
    except OSError as error:
        raise Error(f"cannot write the operator in {folder}: {error.strerror}") from None


def read_operator(folder: Path) -> SavedOperator:
    """Reads a saved operator and verifies all its checksums, because a damaged module can crash the process."""
    path = folder / _LISTING
    if not path.is_file():
        raise CheckpointError(f"{folder} is not a saved operator: it has no {_LISTING}")
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_LISTING_BYTES))
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this ktiree reads up to {FORMAT_VERSION}; upgrade it"
            )
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError
        signature = Signature.from_json(fields["signature"])
        for name in _checked_files(fields, signature):
            if not (folder / name).is_file() or file_checksum(folder / name) != fields["files"][name]:
                raise CheckpointError(
                    f"{folder / name} is missing or fails its checksum; copy or save the folder again"
                )
        paths = (folder / name for name in _source_files(fields))
        source = OperatorSource(*(Source(each.read_bytes().decode(), str(each)) for each in paths))
        rest = {name: fields[name] for name in ("formats", "targets", "matmul_interface", "built_by")}
        rest |= {name: int(fields.get(name, 0)) for name in ("lowering", "experts_interface")}
        return SavedOperator(folder, source, signature, **rest)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is damaged; copy or save the folder again") from None


def _source_files(fields: dict[str, Any]) -> list[str]:
    return [_SOURCE, _MICROKERNELS] if fields.get("has_microkernels") else [_SOURCE]


def _checked_files(fields: dict[str, Any], signature: Signature) -> list[str]:
    modules = (f"{label}/{module}.vmfb" for label in fields["targets"] for module in signature.modules)
    return [*_source_files(fields), *modules]


def _checksum(fields: dict[str, Any]) -> str:
    return content_hash(json.dumps(fields, sort_keys=True))
