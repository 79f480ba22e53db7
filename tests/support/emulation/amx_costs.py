"""A model of the cycles that a Sapphire Rapids core needs for a trace of instructions: the largest of five bounds.

Tile costs are the throughputs in chapter 20 of Intel's Optimization Reference Manual: 16 cycles for a product
whatever its depth, 8 for a load from the first-level cache and 16 from the second, and 16 for a store. Loads with the
streaming hint count as from the second. The rest follows that manual's Golden Cove and the port usage at uops.info:
six instructions a cycle; two 64-byte loads and one store; and two ports for 512-bit operations, of which only one
shuffles and only the other shifts.

It is a lower bound. It leaves out memory and TLB misses, latencies (a product's 52 cycles, and the wait for a tile
register, as those are not renamed), mispredicted branches, throttling, the cost of configuring, and all work outside
the configured tiles: encoding, gathering, the activation and writing results.
"""

from typing import NamedTuple

import iced_x86

_NAMES = {value: name.lower() for name, value in vars(iced_x86.Mnemonic).items() if name.isupper()}
_READS = {iced_x86.OpAccess.READ, iced_x86.OpAccess.COND_READ, iced_x86.OpAccess.READ_WRITE}
_WRITES = {iced_x86.OpAccess.WRITE, iced_x86.OpAccess.COND_WRITE, iced_x86.OpAccess.READ_WRITE}
_TILE_COSTS = {"tileloadd": ("load", 8), "tileloaddt1": ("load", 16), "tilestored": ("store", 16)}

# Operations on either port, on the one that shuffles, and on the one that shifts, by how a mnemonic begins.
_PORTS = {
    ("vpermi2b", "vpermt2b", "vpermi2w", "vpermt2w"): (1, 2, 0),
    ("vpermw", "vcvtph2ps", "vcvtps2ph"): (1, 1, 0),
    ("vpmovdw", "vpmovdb", "vpmovwb"): (0, 2, 0),
    ("vpmulld",): (2, 0, 0),
    ("vdivps", "vsqrtps"): (1, 0, 11),
    ("vperm", "vpshuf", "vshuf", "vpunpck", "vunpck", "vpmovzx", "vpmovsx", "vpalignr", "valign", "vpack"): (0, 1, 0),
    ("vbroadcast", "vpbroadcast", "vinsert", "vextract", "vpinsr", "vpextr", "vcmp", "vpcmp", "vptest"): (0, 1, 0),
    ("vpsll", "vpsrl", "vpsra", "vprol", "vpror", "vpmin", "vpmax", "vpabs"): (0, 0, 1),
    ("v",): (1, 0, 0),
}
_MOVES = ("vmov", "vbroadcast", "vpbroadcastd", "vpbroadcastq", "vextract")  # With memory, these need no port.


class Bounds(NamedTuple):
    tile: float
    load: float
    store: float
    vector: float
    issue: float

    def per(self, count):
        return Bounds(*(round(cycles / count, 1) for cycles in self))


def bounds(executed):
    """For pairs of an instruction and how often it ran."""
    cycles, ports, factory = dict.fromkeys(Bounds._fields, 0.0), [0, 0, 0], iced_x86.InstructionInfoFactory()
    for instruction, count in executed:
        name = _NAMES[instruction.mnemonic]
        cycles["issue"] += count / 6
        if name.startswith("tdp") or name in _TILE_COSTS:
            bound, cost = _TILE_COSTS.get(name, ("tile", 16))
            cycles[bound] += count * cost
            continue
        accesses = {memory.access for memory in factory.info(instruction).used_memory()}
        if accesses & _READS or name.startswith("prefetch"):
            cycles["load"] += count / 2
        if accesses & _WRITES:
            cycles["store"] += count * (1 if iced_x86.MemorySizeExt.size(instruction.memory_size) == 64 else 0.5)
        if name.startswith("v") and not (accesses and name.startswith(_MOVES)):
            used = next(used for beginnings, used in _PORTS.items() if name.startswith(beginnings))
            ports = [total + count * each for total, each in zip(ports, used, strict=True)]
    return Bounds(**cycles | {"vector": max(sum(ports) / 2, *ports[1:])})
