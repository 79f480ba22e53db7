"""Adds the dispatch of `kernels_mlir/tiled/rendezvous.mlir` to each phase of a scheduled module.

IREE schedules a dispatch by its data dependencies, and this one has none, so it is added after scheduling.
"""

import re

WORKERS_KEY = "rendezvous"  # An entry point's reflection key for the global that holds the number of workgroups.

_ENTRY_POINT = re.compile(rf'^  util\.func public [^\n]*{WORKERS_KEY} = "(\w+)"[^\n]*\n.*?^  }}$', re.M | re.S)
_EXECUTION = re.compile(r"^( +)(%\S+ = stream\.cmd\.execute [^\n]*\n)(.*?)^(?=\1})", re.M | re.S)
# The generic form, because the custom syntax needs at least one buffer.
_DISPATCH = (
    '"stream.cmd.dispatch"(%workers) <{entry_points = [@rendezvous::@rendezvous], resource_accesses = [], '
    "operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>}> : (index) -> ()"
)


def is_wanted(mlir: str) -> bool:
    return f'{WORKERS_KEY} = "' in mlir


def with_rendezvous(scheduled: str) -> str:
    """Rewrites the text of a module as IREE prints it at the end of its stream phase."""
    return _ENTRY_POINT.sub(_in_entry_point, scheduled)


def _in_entry_point(function: re.Match[str]) -> str:
    head, _, body = function[0].partition("\n")
    # Unless the load is immutable, IREE records the commands again for each call.
    mark = "" if f"mutable @{function[1]} " in function.string else "immutable"
    return f"{head}\n%workers = util.global.load {mark} @{function[1]} : index\n{_EXECUTION.sub(_in_execution, body)}"


def _in_execution(execution: re.Match[str]) -> str:
    indent, head, body = execution.groups()
    phases = re.split(rf"^(?={indent}  stream\.cmd\.)", body, flags=re.M)[1:]
    return head + "".join(f"stream.cmd.concurrent {{\n{phase}{_DISPATCH}\n}}\n" for phase in phases)
