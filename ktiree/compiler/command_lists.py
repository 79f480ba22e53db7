"""Turns each command buffer of a module into a command list, and one dispatch of the executor that runs it.

IREE's workers all claim workgroups from one counter, with no regard to NUMA nodes, and its host code records every
dispatch again for each call. A command list is a constant of the module, so a call only works out the few numbers that
depend on its sizes. `kernels_mlir/ukernels/executor/commands.h` defines the format.
"""

import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ktiree.errors import Error

_PLACEHOLDER = "run_command_list"  # The function in `kernels_mlir/ops/executor.mlir`.
# With these, IREE records each command buffer in the function that runs it.
IREE_FLAGS = ["--iree-hal-indirect-command-buffers=false", "--iree-hal-memoization=false"]

# As in the executor.
_MAX_BUFFERS, _MAX_COMMANDS = 29, 32
_COPY, _FILL, _TRANSFER_BYTES = 2**30, 2**30 + 1, 2**16
_COUNTER_PAIR_BYTES = 256

_FUNCTION = re.compile(r"^  util\.func public @(\w+)\(.*?^  }\n", re.M | re.S)
_COMMAND_BUFFER = re.compile(
    r"^( +(%\S+) = hal\.command_buffer\.create device\((%\S+) [^\n]*\n)(.*?)(?=^ +hal\.command_buffer\.finalize<)",
    re.M | re.S,
)
_CONSTANT = re.compile(r"(%\S+) = arith\.constant (-?\d+) : (index|i\d+)\n")
_COMMAND = re.compile(r"^ +hal\.command_buffer\.(\w+)<(.*?)flags\(\"?None\"?\)\n", re.M | re.S)
_LOOKUP = re.compile(r"^ +(%\S+) = (hal\.executable\.lookup\.function target\((%\S+) [^\n]*::@(\w+)\) : i64)\n", re.M)
_DISPATCH = re.compile(r"\)\[(%\S+)\] workgroups\(\[(.*?)\]\)(?: constants\(\[(.*?)\]\))?")
_BINDING = re.compile(r"\((%\S+) : !hal\.buffer\)\[([^,\]]+)(?:, (%[^\]]+))?\]")


class _Command(NamedTuple):
    kernel_and_grid: list[int]
    operands: list[int]
    matmul_input: tuple[str, ...]  # A matmul's kernel, and the buffer and offset of its input. Others have none.
    dense_bytes: int = 0


def is_wanted(mlir: str) -> bool:
    return f"@{_PLACEHOLDER}(" in mlir


def with_command_lists(module: str, matmuls: Mapping[str, bool]) -> str:
    """Rewrites the text of a module as IREE prints it at the end of its HAL phase.

    Args:
        matmuls: The kernels that stream weights, and for each whether those are dense.

    Raises:
        Error: If the text is not printed as expected.
    """
    placeholder = next((each for each in _FUNCTION.finditer(module) if each[1] == _PLACEHOLDER), None)
    executor = _LOOKUP.search(placeholder[0]) if placeholder else None
    if executor is None:
        raise _unexpected("the executor")

    def in_function(function: re.Match[str]) -> str:
        if function[1].startswith("set_"):  # These change what the executor reads.
            return function[0]
        constants = {name: int(number) for name, number, _ in _CONSTANT.findall(function[0])}
        writers: list[_ListWriter] = []

        def in_command_buffer(found: re.Match[str]) -> str:
            creation, name, device, body = found.groups()
            writers.append(writer := _ListWriter(f"%{function[1]}_list_{len(writers)}", constants, matmuls))
            creation = re.sub(r"categories\(.*?\)", 'categories("Transfer|Dispatch")', creation)
            return creation + writer.read(body) + writer.dispatch(name, device, executor)

        text, count = _COMMAND_BUFFER.subn(in_command_buffer, function[0])
        if count != function[0].count("hal.command_buffer.create"):
            raise _unexpected(f"the command buffers of {function[1]}")
        return "".join(writer.definitions for writer in writers) + text

    return _FUNCTION.sub(lambda function: "" if function[1] == _PLACEHOLDER else in_function(function), module)


class _ListWriter:
    """Makes the list of one command buffer. The names of the values that it defines begin with `prefix`."""

    def __init__(self, prefix: str, constants: dict[str, int], matmuls: Mapping[str, bool]) -> None:
        self._prefix, self._constants, self._matmuls = prefix, constants, matmuls
        self.definitions = ""  # What `dispatch` needs at the top level of the module.
        self._lines: list[str] = []
        self._phases: list[list[_Command]] = [[]]
        self._kernels: dict[str, tuple[str, str]] = {}  # For each lookup, its kernel's name and first lookup.
        self._buffers: dict[str, int] = {}
        self._values: dict[str, tuple[int, str]] = {}  # Each one's index and type.

    def read(self, body: str) -> str:
        """Takes the commands out of a command buffer's text, and returns the other operations."""
        first_lookups: dict[str, str] = {}

        def keep_first(lookup: re.Match[str]) -> str:
            value, _, _, kernel = lookup.groups()
            self._kernels[value] = kernel, first_lookups.setdefault(kernel, value)
            return lookup[0] if first_lookups[kernel] == value else ""

        rest = _COMMAND.sub(self._add_command, _LOOKUP.sub(keep_first, body))
        if "hal.command_buffer." in rest or "^bb" in rest:
            raise _unexpected("a straight sequence of commands")
        return rest

    def dispatch(self, command_buffer: str, device: str, executor: re.Match[str]) -> str:
        """Returns the operations that hand the list, its values and its buffers to the executor."""
        if len(self._buffers) > _MAX_BUFFERS:
            raise Error(f"a step uses {len(self._buffers)} buffers, but the executor takes at most {_MAX_BUFFERS}")
        emit, index, on_device = self._emit, self._index, f"<{device} : !hal.device>"
        self._lines.append(
            f"{self._prefix}_known, {self._prefix}_workers = hal.device.query{on_device} "
            'key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64'
        )
        workers = emit(f"arith.index_cast {self._prefix}_workers : i64 to index")
        header = [(f"{self._prefix}_workers", "i64"), (emit("util.global.load @workers_spin : i64"), "i64")]
        values = [*header, *((name, type) for name, (_, type) in self._values.items())]
        values_bytes = -(-8 * len(values) // _COUNTER_PAIR_BYTES) * _COUNTER_PAIR_BYTES
        counters = emit(f"arith.addi {workers}, {index(1)} : index")
        progress_bytes = emit(f"arith.muli {counters}, {index(_COUNTER_PAIR_BYTES)} : index")
        size = emit(f"arith.addi {progress_bytes}, {index(values_bytes)} : index")
        memory = emit(f"util.buffer.alloc uninitialized <alignment = 128> : !util.buffer{{{size}}}")
        whole = f"!util.buffer{{{size}}}"
        self._lines.append(
            f"util.buffer.fill {emit('arith.constant 0 : i8')}, {memory}[{index(0)} for {size}] : i8 -> {whole}"
        )
        for place, (value, type) in enumerate(values):
            if type == "index":
                value, type = emit(f"arith.index_cast {value} : index to i64"), "i64"
            where = f"{index(8 * place)} for {index(int(type[1:]) // 8)}"
            self._lines.append(f"util.buffer.store {value}, {memory}[{where}] : {type} -> {whole}")

        words = [*(word for phase in self._phases for word in _phase_words(phase)), 0]
        self.definitions, length = _aligned_constant(name := f"@{self._prefix[1:]}", words), 8 * len(words)
        constant = emit(f"util.global.load {name} : !util.buffer")
        allocator = emit(f"hal.device.allocator{on_device} : !hal.allocator")
        own_words = self._imported(allocator, constant, index(length), "DispatchStorage|SharingImmutable")
        own_memory = self._imported(allocator, memory, size, "DispatchStorage")
        bindings = [(own_words, index(0), index(length)), (own_memory, index(0), index(values_bytes))]
        bindings.append((own_memory, index(values_bytes), progress_bytes))
        bindings += [
            (each, index(0), emit(f"hal.buffer.length<{each} : !hal.buffer> : index")) for each in self._buffers
        ]
        bindings += bindings[:1] * (_MAX_BUFFERS - len(self._buffers))
        executable = emit(f"util.global.load immutable @{executor[3][1:]} : !hal.executable")
        kernel = emit(executor[2].replace(executor[3], executable))
        listed = ", ".join(f"({buffer} : !hal.buffer)[{offset}, {length}]" for buffer, offset, length in bindings)
        self._lines.append(
            f"hal.command_buffer.dispatch<{command_buffer} : !hal.command_buffer> "
            f"target({executable} : !hal.executable)[{kernel}] workgroups([{workers}, {index(1)}, {index(1)}]) "
            f'bindings([{listed}]) flags("None")'
        )
        return "".join(f"    {line}\n" for line in self._lines)

    def _add_command(self, command: re.Match[str]) -> str:
        kind, text = command.groups()
        found = _BINDING.findall(text)
        bindings = [(buffer, offset) for buffer, offset, _ in found]
        if kind == "execution_barrier":
            self._phases.append([])
        elif kind == "dispatch" and (dispatch := _DISPATCH.search(text)) and len(found) == text.count("!hal.buffer)"):
            name, lookup = self._kernels[dispatch[1]]
            grid, constants = (each.split(", ") if each else [] for each in dispatch.groups()[1:])
            words = self._words(self._operand(lookup, "i64"), grid, [(each, "i32") for each in constants], bindings)
            dense_bytes = self._operand(found[1][2], "index") if self._matmuls.get(name) else 0
            self._append(_Command(*words, (name, *bindings[0]) if name in self._matmuls else (), dense_bytes))
        elif kind == "copy_buffer" and (length := re.search(r"length\((%\S+)\)", text)):
            self._add_transfer(_COPY, length[1], [], bindings)
        elif kind == "fill_buffer" and (pattern := re.search(r"pattern\((%\S+) : i(\d+)\)", text)):
            word = pattern[1]
            if (bits := int(pattern[2])) < 32:
                factor = self._emit(f"arith.constant {(2**32 - 1) // (2**bits - 1)} : i32")
                word = self._emit(f"arith.muli {self._emit(f'arith.extui {word} : i{bits} to i32')}, {factor} : i32")
            self._add_transfer(_FILL, found[0][2], [(word, "i32")], bindings)
        else:
            raise _unexpected(f"the operands of the command {kind}")
        return ""

    def _add_transfer(
        self, kernel: int, length: str, more: list[tuple[str, str]], bindings: Sequence[tuple[str, str]]
    ) -> None:
        count = self._emit(f"arith.ceildivui {length}, {self._index(_TRANSFER_BYTES)} : index")
        halves = [(length, "index"), (self._emit(f"arith.shrui {length}, {self._index(32)} : index"), "index")]
        grid = [count, self._index(1), self._index(1)]
        self._append(_Command(*self._words(kernel, grid, halves + more, bindings), ()))

    def _append(self, command: _Command) -> None:
        if len(self._phases[-1]) == _MAX_COMMANDS:
            self._phases.append([])
        self._phases[-1].append(command)

    def _words(
        self, kernel: int, grid: list[str], constants: list[tuple[str, str]], bindings: Iterable[tuple[str, str]]
    ) -> tuple[list[int], list[int]]:
        words = [len(constants), *(self._operand(*constant) for constant in constants)]
        for buffer, offset in bindings:
            words += [self._buffers.setdefault(buffer, len(self._buffers)), self._operand(offset, "index")]
        return [kernel, *(self._operand(count, "index") for count in grid)], words

    def _operand(self, value: str, type: str) -> int:
        if value in self._constants:
            return self._constants[value] % 2**32 if type == "i32" else self._constants[value]
        return ~self._values.setdefault(value, (2 + len(self._values), type))[0]

    def _imported(self, allocator: str, memory: str, size: str, usage: str) -> str:
        kind = self._emit('hal.memory_type<"DeviceLocal|HostVisible"> : i32')
        uses = self._emit(f'hal.buffer_usage<"{usage}"> : i32')
        affinity, start = self._emit("arith.constant -1 : i64"), self._index(0)
        name = f"{self._prefix}_{len(self._lines)}"
        self._lines += [
            f"{name}_ok, {name} = hal.allocator.import<{allocator} : !hal.allocator> "
            f"source({memory} : !util.buffer)[{start}, {size}] affinity({affinity}) "
            f"type({kind}) usage({uses}) : i1, !hal.buffer"
        ]
        return name

    def _index(self, number: int) -> str:
        self._constants[name := self._emit(f"arith.constant {number} : index")] = number
        return name

    def _emit(self, operation: str) -> str:
        self._lines.append(f"{(name := f'{self._prefix}_{len(self._lines)}')} = {operation}")
        return name


def _aligned_constant(name: str, words: Sequence[int]) -> str:
    """Defines a global with a copy of `words`. A module's own data is only as aligned as its loader left it."""
    data = struct.pack(f"<{len(words)}q", *words)
    buffer = "!util.buffer{%size}"
    return f"""  util.global private {name} : !util.buffer
  util.initializer {{
    %start = arith.constant 0 : index
    %size = arith.constant {len(data)} : index
    %data = util.buffer.constant : !util.buffer = dense<"0x{data.hex()}"> : tensor<{len(words)}xi64>
    %copy = util.buffer.alloc uninitialized <alignment = 64> : {buffer}
    util.buffer.copy %data[%start], %copy[%start], %size : {buffer} -> {buffer}
    util.global.store %copy, {name} : !util.buffer
    util.return
  }}
"""


def _phase_words(commands: Sequence[_Command]) -> list[int]:
    if not commands:
        return []
    words: list[int] = []
    previous: tuple[str, ...] = ()
    for head, operands, matmul_input, dense_bytes in sorted(commands, key=lambda each: each.matmul_input):
        joins_previous, previous = bool(previous) and previous == matmul_input, matmul_input
        words += [3 + len(head) + len(operands), *head, joins_previous, dense_bytes, *operands]
    return [2 + len(words), sum(not each.matmul_input for each in commands), *words]


def _unexpected(part: str) -> Error:
    return Error(
        f"cannot find {part} in the module that IREE has scheduled; "
        "install the version of iree-base-compiler that ktiree requires"
    )
