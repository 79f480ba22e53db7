"""Extracts the scalar arithmetic of an elementwise function."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from ktiree.compiler.frontend.mlir import SourceError, broadcast_loop, is_tensor, name_of, producer

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.extract")


class ScalarFunction:
    """Traces a linalg function back from its result. Raises `SourceError` at an operation that is not elementwise."""

    def __init__(self, function: Any) -> None:
        self.arity = len(function.arguments)
        self._names = {argument: f"%operand_{at}" for at, argument in enumerate(function.arguments)}
        self._varying = set(self._names.values())  # All other values are constants, which may be broadcast.
        self._inputs: dict[Any, tuple[Any, Any, bool]] = {}  # Body argument -> (operation, operand, is in place).
        self._steps: list[tuple[str, str, list[tuple[str, Any]], str, Any]] = []
        self._result = self._name(list(function.entry_block)[-1].operands[0])

    def text(self, *, on_vectors: bool) -> str:
        """Returns MLIR that computes %result from %operand_0 and so on, on scalars or on one-lane vectors."""

        def spelled(type: Any) -> str:
            return f"vector<1x{type}>" if on_vectors else str(type)

        lines = []
        for result, name, operands, attributes, type in self._steps:
            if name == "arith.constant" and on_vectors:
                lines.append(f'{result}_alone = "{name}"() {{{attributes}}} : () -> {type}')
                lines.append(f"{result} = vector.broadcast {result}_alone : {type} to {spelled(type)}")
                continue
            names, types = ", ".join(each for each, _ in operands), ", ".join(spelled(each) for _, each in operands)
            lines.append(f'{result} = "{name}"({names}) {{{attributes}}} : ({types}) -> {spelled(type)}')
        return "\n".join([*lines, f"%result = arith.bitcast {self._result} : {spelled('f32')} to {spelled('f32')}"])

    def _name(self, value: Any) -> str:
        """Returns the name of the scalar that stands for each element of `value`."""
        if value not in self._names:
            self._names[value] = self._followed(value)
        return self._names[value]

    def _followed(self, value: Any) -> str:
        if value in self._inputs:
            return self._moved(*self._inputs[value])
        if (operation := producer(value)) is None:
            raise SourceError("it has control flow")
        name = name_of(operation)
        if name == "arith.constant":
            return self._constant(operation)
        if name == "tensor.cast":
            return self._name(operation.operands[0])
        if name in _RESHAPES:
            is_in_place = name == "tensor.extract" and _reads_in_place(operation)
            return self._moved(operation, operation.operands[0], is_in_place)
        if name.startswith("linalg.") and linalg.get_indexing_maps(operation.operation) is not None:
            return self._through_body(operation, list(operation.results).index(value))
        if name.startswith(("arith.", "math.")) and len(operation.results) == 1:
            operands = [(self._name(each), _element(each)) for each in operation.operands]
            attributes = ", ".join(f"{key} = {operation.attributes[key]}" for key in operation.attributes)
            return self._step(name, operands, attributes, _element(value))
        raise SourceError(f"{name} is not elementwise", operation)

    def _through_body(self, operation: Any, result: int) -> str:
        maps = [each.value for each in linalg.get_indexing_maps(operation.operation)]
        written, body = maps[len(maps) - len(operation.results) + result], operation.regions[0].blocks[0]
        if not written.is_permutation:
            raise SourceError("it has a reduction", operation)
        for argument, operand, indexing in zip(body.arguments, operation.operands, maps, strict=False):
            self._inputs[argument] = operation, operand, indexing == written
        return self._name(list(body)[-1].operands[result])

    def _moved(self, operation: Any, operand: Any, is_in_place: bool) -> str:
        if (name := self._name(operand)) in self._varying and not is_in_place:
            raise SourceError("it moves values to other places", operation)
        return name

    def _constant(self, operation: Any) -> str:
        value = operation.value
        if is_tensor(operation.result):
            if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
                raise SourceError("it has a constant that differs from place to place", operation)
            value = value.get_splat_value()
        return self._step("arith.constant", [], f"value = {value}", _element(operation.result))

    def _step(self, name: str, operands: list[tuple[str, Any]], attributes: str, type: Any) -> str:
        result = f"%result_{len(self._steps)}"
        self._steps.append((result, name, operands, attributes, type))
        if any(each in self._varying for each, _ in operands):
            self._varying.add(result)
        return result


def _reads_in_place(read: Any) -> bool:
    """Tells whether an extract reads a scalar, or broadcasts between tensors of one rank, and so of one shape."""
    loops = [broadcast_loop(place) for place in list(read.operands)[1:]]
    if not loops or loops != list(range(len(loops))):
        return not loops
    *_, written = (each.value for each in linalg.get_indexing_maps(read.parent))
    return bool(written == ir.AffineMap.get_identity(len(loops)))


def _element(value: Any) -> Any:
    return value.type.element_type if is_tensor(value) else value.type
