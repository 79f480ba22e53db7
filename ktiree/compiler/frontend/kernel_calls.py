"""Turns `stablehlo.custom_call @ktiree.linear` and `@ktiree.moe` into calls of `modules/operator_kernels.mlir`.

Their weights are arguments of the function, declared as tensors of the shape that they have when dequantized. Each
becomes the arguments that stand for a packed weight: codes, scales, the layout's id, and its sizes.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from ktiree.compiler.frontend.mlir import (
    SourceError,
    call_target,
    compare,
    index,
    is_tensor,
    name_of,
    operations_in,
    require,
    size,
)
from ktiree.errors import ArgumentError
from ktiree.tables.activations import named_activation

# Each operand's name, and a letter for each of its axes. Those with the same letter must agree.
_KERNELS = {
    "ktiree.linear": ({"x": "TK"}, {"weight": "NK"}, "TN"),
    "ktiree.moe": ({"x": "TH", "ids": "Tk", "weights": "Tk"}, {"gate": "EIH", "up": "EIH", "down": "EHI"}, "TH"),
}
_PACKED_TYPES = ("tensor<?x?x?x16xi32>", "tensor<?x?x?x16xi16>", "index")
_SIZE_READERS = ("tensor.dim", "stablehlo.get_dimension_size")
_MAX_ROUTES = 4096
_DECLARED = "ktiree.declared"


def replace_all(module: Any, function: Any) -> list[int]:
    """Replaces all calls of ktiree's kernels, and returns the indices of the arguments that are weights."""
    calls = [each for each in operations_in(function) if call_target(each).startswith("ktiree.")]
    arguments, weights = list(function.arguments), set()
    for call in calls:
        for weight in _checked_operands(call)[1].values():
            if weight not in arguments:
                raise SourceError(f"the weights of @{call_target(call)} must be arguments of the public function", call)
            weights.add(arguments.index(weight))
    if not calls:
        return []
    packed = _with_packed_arguments(function, weights)
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            call.result.replace_all_uses_with(_lowered(module, call, packed))
        call.erase()
    for use in (use for stand_in in packed for use in stand_in.uses):
        if name_of(use.owner) not in _SIZE_READERS:
            raise SourceError("a packed weight can only go to ktiree's own kernels", use.owner)
    return sorted(weights)


def operands_of(call: Any) -> list[Any]:
    """Returns a custom call's operands, without the results' shapes that JAX adds."""
    shapes = len(call.results) if "indices_of_shape_operands" in call.attributes else 0
    return list(call.operands)[: len(call.operands) - shapes]


def settings_of(call: Any) -> Any:
    """Returns a custom call's attributes, which JAX nests in `mhlo.backend_config`."""
    is_nested = "mhlo.backend_config" in call.attributes
    return call.attributes["mhlo.backend_config"] if is_nested else call.attributes


def call_kernel(module: Any, name: str, operands: list[Any], result_types: list[Any]) -> list[Any]:
    """Calls a function whose definition will be joined to the module later."""
    if name not in ir.SymbolTable(module.operation):
        arguments = ", ".join(f"%{at}: {each.type}" for at, each in enumerate(operands))
        results = ", ".join(map(str, result_types))
        declared = ir.Module.parse(f"util.func private @{name}({arguments}) -> ({results}) attributes {{{_DECLARED}}}")
        module.body.append(declared.body.operations[0].clone(ip=False))
    return list(
        ir.Operation.create("util.call", result_types, operands, {"callee": ir.FlatSymbolRefAttr.get(name)}).results
    )


def is_declaration(operation: Any) -> bool:
    return _DECLARED in operation.attributes


def as_declared(origin: tuple[int, int], arguments: list[dict[str, Any]]) -> tuple[int, int] | None:
    """Maps an (argument, axis) of the rewritten function back to the function that the user wrote."""
    places: list[tuple[int, int] | None] = []
    for at, argument in enumerate(arguments):
        if "is_weight" in argument:
            places += [None] * len(_PACKED_TYPES) + [(at, axis) for axis in range(len(argument["shape"]))]
        else:
            places.append((at, origin[1]) if origin[1] >= 0 else None)
    return places[origin[0]]


def _checked_operands(call: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Checks a kernel call, and returns its array operands and its weight operands by name."""
    if (target := call_target(call)) not in _KERNELS:
        raise SourceError(f"there is no @{target}, only {' and '.join(f'@{name}' for name in _KERNELS)}", call)
    arrays, weights, result = _KERNELS[target]
    operands = operands_of(call)
    wanted = arrays | weights | {"the result": result}
    if len(operands) != len(wanted) - 1 or len(call.results) != 1:
        raise SourceError(f"@{target} takes ({', '.join(arrays | weights)}), and has one result", call)
    given = dict(zip(wanted, [*operands, call.result], strict=True))
    for name, value in given.items():
        elements = ("i32", "i64") if name == "ids" else ("f32",)
        if not (is_tensor(value) and value.type.rank == len(wanted[name]) and str(value.type.element_type) in elements):
            raise SourceError(f"in @{target}, {name} must be {elements[0]} [{', '.join(wanted[name])}]", call)
    return {name: given[name] for name in arrays}, {name: given[name] for name in weights}


def _with_packed_arguments(function: Any, weights: set[int]) -> dict[Any, list[Any]]:
    """Expands each weight into packed arguments. Returns them, keyed by the empty tensor that replaces the weight."""
    block, packed = function.entry_block, {}
    for at, old in enumerate(declared := list(block.arguments)):
        if at not in weights:
            old.replace_all_uses_with(block.add_argument(old.type, old.location))
            continue
        types = [*_PACKED_TYPES, *["index"] * old.type.rank]
        parts = [block.add_argument(ir.Type.parse(each), old.location) for each in types]
        sizes = zip(old.type.shape, parts[len(_PACKED_TYPES) :], strict=True)
        with ir.InsertionPoint.at_block_begin(block):
            stand_in = tensor.empty([known if known >= 0 else given for known, given in sizes], old.type.element_type)
        old.replace_all_uses_with(stand_in)
        packed[stand_in] = parts[: len(_PACKED_TYPES)]
    for _ in declared:
        block.erase_argument(0)
    types = [each.type for each in block.arguments]
    function.function_type = ir.TypeAttr.get(ir.FunctionType.get(types, function.type.results))
    if "arg_attrs" in function.attributes:
        del function.attributes["arg_attrs"]
    return packed


def _lowered(module: Any, call: Any, packed: dict[Any, list[Any]]) -> Any:
    target, (arrays, weights) = call_target(call), _checked_operands(call)
    *axes, result_axes = _KERNELS[target]
    sizes: dict[str, Any] = {}
    for name, value in (arrays | weights).items():
        for axis, letter in enumerate((axes[0] | axes[1])[name]):
            own = size(value, axis)
            require(compare(sizes.setdefault(letter, own), "eq", own), f"{name} does not fit the rest of @{target}")
    require(compare(sizes["T"], "sgt", index(0)), f"@{target} needs a row or more")
    operands = [
        *map(_as_kernels_take_it, arrays.values()),
        *(part for each in weights.values() for part in packed[each]),
    ]
    if target == "ktiree.moe":
        fits = compare(arith.subi(sizes["k"], index(1)), "ult", index(_MAX_ROUTES))
        require(fits, f"@{target} takes 1 to {_MAX_ROUTES} routes per token")
        operands += [*_activation(call), sizes["I"]]
    else:
        operands.append(sizes["N"])

    rows = ir.Type.parse("tensor<?x?xf32>")
    (made,) = call_kernel(module, target.replace(".", "_"), operands, [rows])
    # Tying the shape gives the size checks and `result_sizes` the result's sizes.
    tied = ir.Operation.create("flow.tensor.tie_shape", [rows], [made, *(sizes[letter] for letter in result_axes)])
    return tensor.cast(call.result.type, tied.result)


def _as_kernels_take_it(rows: Any) -> Any:
    if str(rows.type.element_type) == "i32":
        wide = ir.RankedTensorType.get(rows.type.shape, ir.IntegerType.get_signless(64))
        rows = ir.Operation.create("stablehlo.convert", [wide], [rows]).result
    return tensor.cast(ir.Type.parse(f"tensor<?x?x{rows.type.element_type}>"), rows)


def _activation(call: Any) -> list[Any]:
    """Returns the activation's operands from the call's attributes."""
    settings = settings_of(call)
    name, limit, alpha = (
        getattr(settings[key], "value", "?") if key in settings else None
        for key in ("activation", "swiglu_limit", "swiglu_alpha")
    )
    try:
        operands = named_activation(name or "silu", limit, alpha).operands
    except ArgumentError as error:
        raise SourceError(str(error), call) from None
    numbers = (arith.constant(ir.F32Type.get(), float(operands[key])) for key in ("limit", "alpha"))
    return [index(int(operands["activation"])), *numbers]
