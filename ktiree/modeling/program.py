"""A model's whole module as MLIR: the forward pass, once for each way of calling it."""

import json
from pathlib import Path
from typing import NamedTuple

from ktiree.compiler import templates
from ktiree.kvcache.states import MAX_SLOTS
from ktiree.modeling.arguments import decode_shapes
from ktiree.modeling.contents import Contents
from ktiree.modeling.forward import forward
from ktiree.modeling.operators import ModelBuilder
from ktiree.modeling.step import DecodeStep, StagedStep, Step
from ktiree.tables.targets import Target
from ktiree.utils.files import content_hash

EntryPoints = dict[str, list[str]]  # The names of each one's arguments, in order.


class Build(NamedTuple):
    """One of the modules that a model can be compiled to."""

    target: Target
    staged: bool  # In stages, without the routed experts, which shards or other hosts run in between.
    sparse: bool = False

    @property
    def name(self) -> str:
        return self.target.label + "-staged" * self.staged + "-sparse" * self.sparse


class Program(NamedTuple):
    mlir: str
    entry_points: EntryPoints


def emit_program(contents: Contents, build: Build) -> Program:
    builder = ModelBuilder(_used(contents, build), build.target, sparse=build.sparse)
    kinds: list[type[Step]] = [StagedStep if build.staged else Step]
    if build.target.tuned and not (build.staged or build.sparse):
        kinds.append(DecodeStep)
    for kind in kinds:
        step = kind(builder, contents.model, sparse=build.sparse)
        step.begin()
        builder.write("logits", forward(builder, contents.model, step))
        step.end()
    return Program(builder.module(), builder.entry_points)


def program_hash(contents: Contents, build: Build) -> str:
    """Changes with everything that `emit_program` reads, and takes a hundredth of its time."""
    used = _used(contents, build)
    cache = decode_shapes(used.model), MAX_SLOTS
    facts = used.to_json(), list(map(repr, used.entry_spans.values())), cache
    code = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return content_hash(build.name, json.dumps(facts, sort_keys=True), templates.sources_hash(), *code)


def _used(contents: Contents, build: Build) -> Contents:
    return contents.without_experts() if build.staged else contents
