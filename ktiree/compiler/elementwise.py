"""Inlines elementwise StableHLO into hand-tiled kernels, where IREE would not lower it."""

import re
from typing import Any

from ktiree.compiler.frontend.client import ask
from ktiree.errors import ArgumentError

_DEFINITIONS = re.compile(r"^module @elementwise \{\n.*?^\}", re.MULTILINE | re.DOTALL)
_USE = re.compile(r"%(\w+) = ktiree\.elementwise @(\w+)\(([^)\n]*)\) : (?:f32|vector<(\d+)xf32>)")

_lowered: dict[str, dict[str, Any]] = {}  # Nearly all modules have the same definitions.


def is_used(mlir: str) -> bool:
    return "module @elementwise" in mlir


def inlined(mlir: str, name: str) -> str:
    """Removes `module @elementwise`, and inlines its functions at each use. Line numbers are preserved."""
    if not (definitions := _DEFINITIONS.search(mlir)):
        return mlir
    functions = _scalar_functions(definitions[0], mlir.count("\n", 0, definitions.start()), name)

    def expanded(use: re.Match[str]) -> str:
        result, function, operands, lanes = use[1], use[2], use[3].split(","), use[4]
        if function not in functions or len(operands) != functions[function]["arity"]:
            line = mlir.count("\n", 0, use.start()) + 1
            raise ArgumentError(f"{name}, line {line}: no elementwise @{function} takes {len(operands)} operands")
        text: str = functions[function]["on_vectors" if lanes else "on_scalars"]
        text = re.sub(r"%operand_(\d+)", lambda operand: operands[int(operand[1])].strip(), text)
        return text.replace("%result", f"%{result}").replace("vector<1x", f"vector<{lanes}x").replace("\n", " ")

    return _USE.sub(expanded, mlir.replace(definitions[0], "\n" * definitions[0].count("\n")))


def _scalar_functions(definitions: str, lines_before: int, name: str) -> dict[str, Any]:
    if definitions not in _lowered:
        _lowered[definitions] = ask("elementwise", name, source="\n" * lines_before + definitions)
    return _lowered[definitions]
