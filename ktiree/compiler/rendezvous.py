"""Adds the dispatch of `kernels_mlir/ops/rendezvous.mlir` to each phase of a scheduled module.

IREE schedules a dispatch by its data dependencies, and this one has none, so it is added after scheduling. That is
also when an entry point's scratch size is known, and can be fixed so that its commands are recorded only once.
"""

import re

from ktiree.errors import Error

WORKERS_KEY = "rendezvous"  # An entry point's reflection key for the global that holds the number of workgroups.

_ENTRY_POINT = re.compile(rf'^  util\.func public [^\n]*{WORKERS_KEY} = "(\w+)"[^\n]*\n.*?^  }}$', re.M | re.S)
_EXECUTION = re.compile(r"^( +)(%\S+ = stream\.cmd\.execute [^\n]*\n)(.*?)^(?=\1})", re.M | re.S)
_CONSTANT_SCRATCH = re.compile(r"iree\.abi\.transients\.size\.constant = (\d+)")
_SCRATCH_LENGTH = re.compile(r"hal\.buffer\.length<[^\n]*")
# The generic form, because the custom syntax needs at least one buffer.
_DISPATCH = (
    '"stream.cmd.dispatch"(%rendezvous_workers) <{entry_points = [@rendezvous::@rendezvous], resource_accesses = [], '
    "operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0>}> : (index) -> ()"
)


def is_wanted(mlir: str) -> bool:
    return f'{WORKERS_KEY} = "' in mlir


def with_rendezvous(scheduled: str) -> str:
    """Rewrites the text of a module as IREE prints it at the end of its stream phase.

    Raises:
        Error: If the text is not printed as expected. Otherwise the workers would sleep between phases, unnoticed.
    """
    changed, count = _ENTRY_POINT.subn(_in_entry_point, scheduled)
    _require(0 < count == scheduled.count(f'{WORKERS_KEY} = "'), "entry points")
    return changed


def _in_entry_point(function: re.Match[str]) -> str:
    head, _, body = function[0].partition("\n")
    changed, count = _EXECUTION.subn(_in_execution, body)
    _require(0 < count == body.count("stream.cmd.execute"), "command buffers")
    if size := _CONSTANT_SCRATCH.search(head):  # A length that is read from the buffer would count as dynamic.
        changed, count = _SCRATCH_LENGTH.subn(f"arith.constant {size[1]} : index", changed)
        _require(count == 1, "scratch memory")
    # Unless the load is immutable, IREE records the commands again for each call.
    mark = "" if f"mutable @{function[1]} " in function.string else "immutable"
    return f"{head}\n%rendezvous_workers = util.global.load {mark} @{function[1]} : index\n{changed}"


def _in_execution(execution: re.Match[str]) -> str:
    indent, head, body = execution.groups()
    before, *phases = re.split(rf"^(?={indent}  stream\.cmd\.)", body, flags=re.M)
    _require(not before, "phases")
    return head + "".join(f"stream.cmd.concurrent {{\n{phase}{_DISPATCH}\n}}\n" for phase in phases)


def _require(is_found: bool, parts: str) -> None:
    if not is_found:
        raise Error(
            f"cannot find the {parts} in the module that IREE has scheduled; "
            "install the version of iree-base-compiler that ktiree requires"
        )
