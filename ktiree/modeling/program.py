"""Emits a model's whole module as MLIR: the forward pass, once for each entry point."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ktiree.compiler import templates
from ktiree.modeling.contents import Contents
from ktiree.modeling.forward import draft, draft_store, forward
from ktiree.modeling.operators import ModelBuilder
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.step import AbsorbedStep, DraftStep, DraftStoreStep, StagedStep, Step
from ktiree.modeling.vision.program import emit_tower
from ktiree.tables.targets import Target
from ktiree.utils.files import content_hash

KINDS = ("staged", "sparse", "vision")
EntryPoints = dict[str, list[str]]  # The names of each entry point's arguments, in order.


class Build(NamedTuple):
    """One of the modules that a model can be compiled to."""

    target: Target
    staged: bool = False  # Cut into stages, without the routed experts, which an `ExpertGroup` runs in between.
    sparse: bool = False
    vision: bool = False  # Only the vision tower.

    @property
    def name(self) -> str:
        return "-".join([self.target.label, *(kind for kind in KINDS if getattr(self, kind))])


class Program(NamedTuple):
    mlir: str
    entry_points: EntryPoints


def emit_program(contents: Contents, build: Build) -> Program:
    model, used = contents.model, _used(contents, build)
    if build.vision and model.vision:
        builder = ModelBuilder(used, model.vision.hidden_size, model.vision.kernels(), build.target)
        emit_tower(builder, model.vision, model.hidden_size)
        return Program(builder.module(), builder.entry_points)
    builder = ModelBuilder(used, model.hidden_size, model.kernels(), build.target)

    def emit(kind: type[Step], compute: Callable[[ModelBuilder, ModelSpec, Step], None] = forward) -> None:
        step = kind(builder, model.step_sizes, sparse=build.sparse, gives_hidden_states=bool(head))
        step.begin()
        compute(builder, model, step)
        step.end()

    head = None if build.staged or build.sparse else model.draft_head
    emit(StagedStep if build.staged else Step)
    if "expanded_runs" in builder.entry_points.get("step", ()):
        emit(AbsorbedStep)
    if head:
        emit(DraftStep, draft)
    if head and head.has_cache:
        emit(DraftStoreStep, draft_store)
    return Program(builder.module(), builder.entry_points)


def program_hash(contents: Contents, build: Build) -> str:
    """Hashes everything that `emit_program` reads, in a hundredth of its time."""
    used = _used(contents, build)
    facts = used.to_json(), repr(used.entry_spans), repr(used.model.step_sizes.types())
    code = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return content_hash(build.name, json.dumps(facts, sort_keys=True), templates.sources_hash(), *code)


def _used(contents: Contents, build: Build) -> Contents:
    if build.vision:
        return contents.tower()
    return contents.without_tower().without_experts() if build.staged else contents.without_tower()
