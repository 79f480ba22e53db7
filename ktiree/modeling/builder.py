"""Emits a module's MLIR as text: typed calls of kernels, the parameters that they read, and entry points."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ktiree.compiler.toolchain import SHARED_FUNCTION
from ktiree.modeling.mlir import INDEX, Type, Value, read_signatures, tensor, without_unused
from ktiree.modeling.parameters import WHOLE_ENTRY

Operand = Value | bool | int | float

_VALUE = re.compile(r"%\w+\.\d+")  # A hint for the reader, and a number that is unique in the module.


class _Operation(NamedTuple):
    results: list[Value]
    text: str
    region: int | None  # Consecutive operations of one region become a function.

    def __str__(self) -> str:
        return f"{_listed(self.results)} = {self.text}"


@dataclass
class _EntryPoint:
    name: str
    types: Mapping[str, Type]  # Of every argument that it may use, in their order.
    arguments: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)  # What is written to some of the arguments.
    prologue: list[_Operation] = field(default_factory=list)
    body: list[_Operation] = field(default_factory=list)


class Builder:
    """Builds one entry point after another over `kernels`, the MLIR of the functions that they may call.

    Attributes:
        entry_points: The names of each finished entry point's arguments, in order.
    """

    def __init__(self, kernels: str, spans: Mapping[str, range]) -> None:
        """`spans` are the bytes that each entry takes among the weights."""
        self.entry_points: dict[str, list[str]] = {}
        self._kernels, self._signatures = kernels, read_signatures(kernels)
        self._spans, self._weights_type = spans, tensor("i8", max(span.stop for span in spans.values()))
        self._functions: list[str] = []
        self._outlined: dict[str, str] = {}  # The names of regions' functions, by their code.
        self._values: dict[str, Value] = {}
        self._numbers = itertools.count()
        self._entry = _EntryPoint("", {})
        self._region: int | None = None
        self._in_prologue = False

    def call(self, kernel: str, /, *operands: Operand, **named: Operand) -> list[Value]:
        """Calls a kernel, as its own signature asks. Numbers become constants, and tensors are cast."""
        parameters, results = self._signatures[kernel]
        given = dict(zip(parameters, operands, strict=False)) | named
        if given.keys() != parameters.keys() or len(operands) + len(named) != len(parameters):
            raise TypeError(f"@{kernel} takes ({', '.join(parameters)}), not ({', '.join(given)})")
        values = [self.convert(given[name], type) for name, type in parameters.items()]
        return self._emit(kernel, results, _call(kernel, values, results))

    def apply(self, kernel: str, /, *operands: Operand, **named: Operand) -> Value:
        """Calls a kernel that has one result."""
        (result,) = self.call(kernel, *operands, **named)
        return result

    def convert(self, operand: Operand, type: Type) -> Value:
        """Makes a constant of a number, or changes which sizes of a tensor are known."""
        if not isinstance(operand, Value):
            return self._emit("constant", [type], f"arith.constant {_literal(operand, type)}")[0]
        if operand.type == type:
            return operand
        if not operand.type.is_compatible(type):
            raise TypeError(f"{operand} is {operand.type}, where {type} is needed")
        return self._emit(_hint(operand), [type], f"tensor.cast {operand} : {operand.type} to {type}")[0]

    def with_shape(self, value: Value, *shape: int | None) -> Value:
        """Tells the compiler sizes that it cannot work out."""
        return self.convert(value, tensor(value.type.element, *shape))

    def size(self, value: Value, axis: int) -> Value:
        return self._emit("size", [INDEX], f"tensor.dim {value}, {self.convert(axis, INDEX)} : {value.type}")[0]

    def constant(self, numbers: Sequence[float], type: Type) -> Value:
        """Emits a tensor with these numbers along its last axis. A single number fills the whole tensor."""
        assert type.shape
        rank = len(type.shape) if len(numbers) > 1 else 0
        listed = ", ".join(f"{number:.17e}" if type.element.startswith("f") else str(number) for number in numbers)
        return self._emit("constant", [type], f"arith.constant dense<{'[' * rank}{listed}{']' * rank}> : {type}")[0]

    def parameter(self, name: str, type: Type) -> Value:
        """Returns an entry of the model's weights, as a view of the one IREE parameter that holds them all."""
        hint = "_".join(part for part in name.split(".") if part != "layers" and not part.isdigit())
        span, whole = self._spans[name], self._weights_type
        part = tensor("i8", len(span))
        with self.prologue():
            weights = self._emit("weights", [whole], f"util.global.load immutable @{WHOLE_ENTRY} : {whole}")[0]
            bounds = f"{self.convert(span.start, INDEX)} for {self.convert(len(span), INDEX)}"
            data = self._emit(hint, [part], f"flow.tensor.slice {weights}[{bounds}] : {whole} -> {part}")[0]
            return self._emit(hint, [type], f"flow.tensor.bitcast {data} : {part} -> {type}")[0]

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """Within `with`, operations go to the start of the entry point, where all that follows can use them."""
        before, self._in_prologue = self._in_prologue, True
        yield
        self._in_prologue = before

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        """Within `with`, operations go into a function of their own. Regions with equal code share one function."""
        self._region = next(self._numbers)
        yield
        self._region = None

    def begin(self, name: str, types: Mapping[str, Type]) -> None:
        """Starts an entry point. Its arguments will be those of `types` that it reads or writes."""
        self._entry = _EntryPoint(name, types)

    def read(self, argument: str) -> Value:
        """Returns an argument of the entry point, or what was last written to it."""
        entry = self._entry
        if argument not in entry.arguments:
            entry.arguments[argument] = self._new_value(argument, entry.types[argument])
        return entry.outputs.get(argument, entry.arguments[argument])

    def write(self, argument: str, value: Value) -> None:
        """Has the entry point leave `value` in the memory of an argument."""
        self.read(argument)
        self._entry.outputs[argument] = self.convert(value, self._entry.types[argument])

    def end(self) -> None:
        """Finishes the entry point. Scratch memory follows its named arguments."""
        entry = self._entry
        names = [name for name in entry.types if name in entry.arguments]
        outputs = [name for name in names if name in entry.outputs]
        results = [entry.outputs[name] for name in outputs]
        declared = [
            f"{entry.arguments[name]}: {entry.types[name]}"
            + (f" {{iree.abi.output = {outputs.index(name)} : index}}" if name in outputs else "")
            for name in names
        ]
        declared.append("%scratch: !hal.buffer_view {iree.abi.transients}")
        operations = [*entry.prologue, *self._with_regions_outlined(entry.body, results)]
        attributes = f'iree.reflection = {{arguments = "{",".join(names)}"}}'
        text = _function(declared, [each.type for each in results], attributes, operations, results)
        self._functions.append(f"util.func public @{entry.name}{text}")
        self.entry_points[entry.name] = names

    def module(self) -> str:
        # IREE's passes take time quadratic in the number of globals, so there is only one.
        named = f'#flow.parameter.named<"model"::"{WHOLE_ENTRY}">'
        weights = f"util.global private @{WHOLE_ENTRY} = {named} : {self._weights_type}\n"
        return without_unused("".join([self._kernels, weights, *self._functions]))

    def _with_regions_outlined(self, body: list[_Operation], returned: list[Value]) -> list[_Operation]:
        """Replaces each region by a call, which passes in what the region reads and returns what is read after it."""
        last_use = {name: at for at, operation in enumerate(body) for name in _VALUE.findall(operation.text)}
        last_use |= {value.name: len(body) for value in returned}
        remaining: list[_Operation] = []
        end = 0
        for region, group in itertools.groupby(body, lambda operation: operation.region):
            operations = list(group)
            end += len(operations)
            if region is None:
                remaining += operations
                continue
            results = [value for each in operations for value in each.results if last_use.get(value.name, 0) >= end]
            remaining += self._outline(operations, results)
        return remaining

    def _outline(self, operations: list[_Operation], results: list[Value]) -> list[_Operation]:
        """Defines a function of these operations, unless there is one already, and returns a call to it."""
        defined = {value.name for operation in operations for value in operation.results}
        used = dict.fromkeys(name for operation in operations for name in _VALUE.findall(operation.text))
        # IREE's IPO pass mishandles repeated operands and results. It skips a function that returns an operand, tied.
        tied = self._new_value("tied", INDEX)
        inputs = [tied, *(self._values[name] for name in used if name not in defined)]
        result_types: list[Type | Value] = [tied, *(value.type for value in results)]
        declared = [f"{value}: {value.type}" for value in inputs]
        text = _function(declared, result_types, SHARED_FUNCTION, operations, [tied, *results])
        code = re.sub(r"%\w+\.", "%", text)
        if code not in self._outlined:
            self._outlined[code] = f"layer_{len(self._outlined)}"
            self._functions.append(f"util.func private @{self._outlined[code]}{text}")
        call = _call(self._outlined[code], inputs, result_types)
        return [
            _Operation([tied], "arith.constant 0 : index", None),
            _Operation([self._new_value("unused", INDEX), *results], call, None),
        ]

    def _emit(self, hint: str, types: Sequence[Type], text: str) -> list[Value]:
        results = [self._new_value(hint, type) for type in types]
        if self._in_prologue:
            self._entry.prologue.append(_Operation(results, text, None))
        else:
            self._entry.body.append(_Operation(results, text, self._region))
        return results

    def _new_value(self, hint: str, type: Type) -> Value:
        value = Value(f"%{hint}.{next(self._numbers)}", type)
        self._values[value.name] = value
        return value


def _function(
    arguments: Sequence[str],
    result_types: Sequence[Type | Value],
    attributes: str,
    operations: Sequence[_Operation],
    results: Sequence[Value],
) -> str:
    """Returns the text that follows a function's name, with its values numbered from zero."""
    head = ",".join(f"\n    {argument}" for argument in arguments)
    returning = f"util.return {_listed(results)} : {_listed(value.type for value in results)}"
    body = "".join(f"  {line}\n" for line in [*operations, returning])
    text = f"({head}) -> ({_listed(result_types)}) attributes {{{attributes}}} {{\n{body}}}\n"
    numbers: dict[str, int] = {}
    return _VALUE.sub(lambda name: f"{name[0].split('.')[0]}.{numbers.setdefault(name[0], len(numbers))}", text)


def _call(function: str, operands: Sequence[Value], result_types: Sequence[Type | Value]) -> str:
    types = _listed(value.type for value in operands)
    return f"util.call @{function}({_listed(operands)}) : ({types}) -> ({_listed(result_types)})"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _hint(value: Value) -> str:
    return value.name[1:].split(".")[0]


def _literal(number: float, type: Type) -> str:
    if type.shape is not None or (isinstance(number, float) and type.element != "f32"):
        raise TypeError(f"{number} is a number, where {type} is needed")
    if type.element == "i1":
        return "true" if number else "false"
    if type.element == "f32":
        return "0x7F800000 : f32" if number == math.inf else f"{number:.9e} : f32"
    return f"{int(number)} : {type}"
