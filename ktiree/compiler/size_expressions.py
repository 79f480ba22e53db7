"""Turns the C expressions in a microkernel's declaration into MLIR, which computes them before the dispatch."""

import ast
from collections.abc import Callable

# C and Python spell these alike, and give them the same precedence. Sizes are never negative where they are divided.
_ARITHMETIC = {
    ast.Add: "addi",
    ast.Sub: "subi",
    ast.Mult: "muli",
    ast.Div: "divui",
    ast.Mod: "remui",
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_FUNCTIONS = {"min": "minsi", "max": "maxsi", "ceil_div": "ceildivui"}
_DIVISIONS = ("divui", "remui", "ceildivui")
_ALLOWED = "earlier sizes, numbers, + - * / % && ||, comparisons, min, max, ceil_div, round_up and choose"


class SizeEmitter:
    """Emits operations on `index` values, each of them once.

    Attributes:
        lines: The operations so far.
        names: The MLIR value of each size that an expression may name.
    """

    def __init__(self, on_divisor: Callable[[str], None]) -> None:
        """`on_divisor` is called with each value that is about to be divided by."""
        self.lines: list[str] = []
        self.names: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._on_divisor = on_divisor

    def emit(self, operation: str) -> str:
        if operation not in self._values:
            self._values[operation] = f"%{len(self._values)}"
            self.lines.append(f"{self._values[operation]} = {operation}")
        return self._values[operation]

    def constant(self, number: int) -> str:
        return self.emit(f"arith.constant {number} : index")

    def compare(self, predicate: str, left: str, right: str) -> str:
        return self.emit(f"arith.cmpi {predicate}, {left}, {right} : index")

    def evaluate(self, expression: str) -> str:
        """Returns the value of a C expression. Raises `ValueError` if it is not one that can be computed here."""
        try:
            return self._size(ast.parse(expression.replace("&&", " and ").replace("||", " or "), mode="eval").body)
        except (SyntaxError, LookupError, ValueError, RecursionError):
            raise ValueError(f"`{expression[:100]}` is not a size, which may use only {_ALLOWED}") from None

    def _size(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(value=int(number)):
                return self.constant(int(number))
            case ast.Name(id=name):
                return self.names[name]
            case ast.BinOp(left, operator, right):
                return self._binary(_ARITHMETIC[type(operator)], self._size(left), self._size(right))
            case ast.Compare() | ast.BoolOp():
                return self._select(self._condition(node), self.constant(1), self.constant(0))
            case ast.Call(ast.Name(id="choose"), [condition, first, second]):
                return self._select(self._condition(condition), self._size(first), self._size(second))
            case ast.Call(ast.Name(id="round_up"), [size, step]):
                steps = self._binary("ceildivui", self._size(size), self._size(step))
                return self._binary("muli", steps, self._size(step))
            case ast.Call(ast.Name(id=function), [left, right]):
                return self._binary(_FUNCTIONS[function], self._size(left), self._size(right))
        raise ValueError

    def _condition(self, node: ast.expr) -> str:
        match node:
            case ast.Compare(left, [operator], [right]):
                return self.compare(_COMPARISONS[type(operator)], self._size(left), self._size(right))
            case ast.Compare():
                raise ValueError  # C does not chain comparisons as Python does.
            case ast.BoolOp(operator, [first, *others]):
                joined, name = self._condition(first), "andi" if isinstance(operator, ast.And) else "ori"
                for other in others:
                    joined = self.emit(f"arith.{name} {joined}, {self._condition(other)} : i1")
                return joined
        return self.compare("ne", self._size(node), self.constant(0))

    def _binary(self, name: str, left: str, right: str) -> str:
        if name in _DIVISIONS:
            self._on_divisor(right)
        return self.emit(f"arith.{name} {left}, {right} : index")

    def _select(self, condition: str, first: str, second: str) -> str:
        return self.emit(f"arith.select {condition}, {first}, {second} : index")
