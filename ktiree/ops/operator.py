"""Operators that users write in StableHLO or linalg, with microkernels in C."""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ktiree.compiler import user_operator
from ktiree.compiler.bitcode import has_clang
from ktiree.compiler.operator_folder import (
    EXPERTS_INTERFACE,
    MATMUL_INTERFACE,
    SavedOperator,
    read_operator,
    write_operator,
)
from ktiree.compiler.source import OperatorSource, read_operator_source
from ktiree.compiler.toolchain import iree_version
from ktiree.compiler.tools import is_installed
from ktiree.compiler.tuning import targets_to_compile
from ktiree.compiler.user_operator import EXPERTS, OPERATOR, Signature, checked_formats
from ktiree.errors import ArgumentError, CheckpointError, Error, warn
from ktiree.ops.operator_arguments import checked_arguments, failure, result_type
from ktiree.runtime import arrays
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.handles import HasHandle, is_tracing
from ktiree.runtime.modules import Module
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.tables.targets import Target, runnable_targets
from ktiree.utils.files import expanded


class Operator(HasHandle):
    """A compiled function of arrays, made by `compile` or `load`. It is native code, so use only what you trust."""

    def __init__(
        self, source: OperatorSource, formats: list[str], saved: SavedOperator | None, execution: ExecutionContext
    ) -> None:
        self._source, self._formats, self._saved, self._execution = source, formats, saved, execution
        self._signature: Signature = saved.signature if saved else user_operator.signature_of(source, execution.target)
        self._modules: dict[tuple[str, Target, tuple[str, ...]], Module] = {}
        self._own = self._module(OPERATOR, execution, formats if self._signature.takes_weights else [])

    @staticmethod
    def compile(
        mlir: str | os.PathLike[str],
        *,
        microkernels: str | os.PathLike[str] | None = None,
        formats: Sequence[str] | None = None,
        runtime: Runtime | None = None,
    ) -> "Operator":
        """Compiles MLIR text or a file with one public function, or takes the result from the cache.

        Args:
            microkernels: The text or the file of C microkernels that the MLIR calls. Compiling them needs `ziglang`.
            formats: The weight formats to compile for, whether it takes weights or is saved as an activation.
                By default all formats. A shorter list compiles faster.
        """
        return Operator(read_operator_source(mlir, microkernels), checked_formats(formats), None, execution_of(runtime))

    @staticmethod
    def load(folder: str | os.PathLike[str], *, runtime: Runtime | None = None) -> "Operator":
        """Loads the folder that `save` or `ktiree compile FILE.mlir` wrote. No compiler is needed."""
        saved = read_operator(_folder(folder))
        return Operator(saved.source, saved.formats, saved, execution_of(runtime))

    def save(
        self,
        folder: str | os.PathLike[str],
        targets: Sequence[str] | None = None,
        *,
        cpu: str | None = None,
        keep_sources: bool = False,
    ) -> None:
        """Compiles into a folder for `load`. `targets` may be of any architecture, and default to the runtime's.

        Args:
            cpu: An LLVM CPU name to schedule the code for, or "native".
            keep_sources: Also writes each module's MLIR and assembly.
        """
        names = [targets] if isinstance(targets, str) else targets
        if names is None:
            names = [] if cpu else [self._execution.target.label]
        elif not (isinstance(names, Collection) and names and all(isinstance(each, str) for each in names)):
            raise ArgumentError(f"targets must list one or more names, not {targets!r}")
        chosen = targets_to_compile(list(names), cpu)
        write_operator(_folder(folder), self._source, self._formats, chosen, keep_sources=bool(keep_sources))

    def __call__(self, *arguments: Any) -> Any:
        """Returns an array, or a tuple of arrays. They are torch tensors if any argument is a tensor."""
        if is_tracing():
            from ktiree.ops import torch_ops

            return torch_ops.operator(self, arguments)
        signature = self._signature
        operands = checked_arguments(signature, self._formats, arguments)
        types = list(map(result_type, signature.results))
        try:
            made = self._execution.workers.evaluate(self._own, "main", operands, types)
        except (ValueError, RuntimeError, LookupError) as error:
            raise failure(signature, arguments, error) from None
        tensor = next(filter(arrays.is_tensor, arguments), None)
        results = [arrays.like(each, tensor) for each in made]
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"Operator({self._signature})"

    def _module(self, kind: str, execution: ExecutionContext, formats: Sequence[str]) -> Module:
        key = kind, execution.target, tuple(formats)
        if key not in self._modules:
            self._modules[key] = self._found(kind, execution, formats)
        return self._modules[key]

    def _found(self, kind: str, execution: ExecutionContext, formats: Sequence[str]) -> Module:
        recipe = self._source, kind, execution.target, formats
        if self._saved:
            try:
                return _stored(self._saved, kind, execution, formats)
            except CheckpointError as refusal:
                can_compile = is_installed("iree.compiler") and (has_clang() or not self._source.microkernels)
                if not (can_compile or user_operator.cache_location(*recipe).module()):
                    raise
                warn(f"{refusal}. Meanwhile, one that is rebuilt in the cache stands in")
        return Module(user_operator.cached_module(*recipe))


def fused_matmuls(operator: Operator, formats: Collection[str], execution: ExecutionContext) -> Module:
    """Returns the matmul module with the operator fused in as its only activation."""
    return operator._module(EXPERTS, execution, checked_formats(formats))


def require_activation(operator: Operator, *, gated: bool) -> None:
    signature = operator._signature
    if signature.no_activation:
        raise ArgumentError(f"{signature} cannot be an activation: {signature.no_activation}")
    if len(signature.arguments) != 1 + gated:
        wanted = "with a gate, an activation takes gate and up" if gated else "without a gate, it takes up alone"
        raise ArgumentError(f"{signature} cannot be this activation: {wanted}")


def _stored(saved: SavedOperator, kind: str, execution: ExecutionContext, formats: Sequence[str]) -> Module:
    mlir, c = saved.source
    tools, more = ("and ziglang are", f" --microkernels {c.name}") if c else ("is", "")
    remedy = f"where iree-base-compiler {tools} installed, run: ktiree compile {mlir.name}{more} -o NEW_FOLDER"
    targets = [execution.target, *(() if execution.is_named else runnable_targets())]
    label = next((each.label for each in targets if each.label in saved.targets), None)
    if label is None:
        wanted = f"the target {execution.target.name}" if execution.is_named else "this CPU"
        raise CheckpointError(
            f"{saved.folder} has no module for {wanted}, only for {', '.join(saved.targets)}; "
            f"{remedy} --target {execution.target.label}"
        )
    if missing := [name for name in formats if name not in saved.formats]:
        raise CheckpointError(f"{saved.folder} has no module for weights in {missing[0]}; {remedy}")
    if saved.miscompiled:
        raise CheckpointError(
            f"{saved.folder} was built by a ktiree that could get {saved.miscompiled} wrong; {remedy}"
        )
    takes_weights_alike = saved.matmul_interface == MATMUL_INTERFACE or not formats
    if takes_weights_alike and (kind != EXPERTS or saved.experts_interface == EXPERTS_INTERFACE):
        execution.workers.start()  # Raise here if the runtime is closed, so that the module is not blamed.
        with contextlib.suppress(Error):
            execution.workers.load(module := Module(saved.module_path(label, kind)))
            return module
    raise CheckpointError(
        f"{saved.folder} was built by ktiree {saved.built_by['ktiree']} with IREE {saved.built_by['iree']}, "
        f"and this one with IREE {iree_version()} cannot run it; {remedy}"
    )


def _folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"folder must be a path, not {type(given).__name__}")
    return expanded(given)
