"""Ends each phase of a scheduled module with the dispatch of `kernels_mlir/tiled/rendezvous.mlir`.

IREE places a dispatch by the data that it needs, and this one needs none. So it is added once the phases are formed.
"""

import re

WORKERS_KEY = "rendezvous"  # In an entry point's reflection, it names the global that holds the number of workgroups.

_ENTRY_POINT = re.compile(rf'^  util\.func public [^\n]*{WORKERS_KEY} = "(\w+)"[^\n]*\n.*?^  }}$', re.M | re.S)
_EXECUTION = re.compile(r"^( +)(%\S+ = stream\.cmd\.execute [^\n]*\n)(.*?)^(?=\1})", re.M | re.S)
# The usual syntax needs at least one buffer.
_DISPATCH = (
    '"stream.cmd.dispatch"(%workers) <{entry_points = [@rendezvous::@rendezvous], resource_accesses = [], '
    "operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>}> : (index) -> ()"
)


def is_wanted(mlir: str) -> bool:
    return f'{WORKERS_KEY} = "' in mlir


def with_rendezvous(scheduled: str) -> str:
    """Takes and gives a module at the end of IREE's stream phase, as IREE prints it."""
    return _ENTRY_POINT.sub(_in_entry_point, scheduled)


def _in_entry_point(function: re.Match[str]) -> str:
    head, _, body = function[0].partition("\n")
    # Unless it is marked so, IREE would record the commands anew for each call.
    mark = "" if f"mutable @{function[1]} " in function.string else "immutable"
    return f"{head}\n%workers = util.global.load {mark} @{function[1]} : index\n{_EXECUTION.sub(_in_execution, body)}"


def _in_execution(execution: re.Match[str]) -> str:
    indent, head, body = execution.groups()
    phases = re.split(rf"^(?={indent}  stream\.cmd\.)", body, flags=re.M)[1:]
    return head + "".join(f"stream.cmd.concurrent {{\n{phase}{_DISPATCH}\n}}\n" for phase in phases)
