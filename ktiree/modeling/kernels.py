"""Chooses the kernels that go into a model's module."""

from dataclasses import dataclass, field

from ktiree.compiler import templates
from ktiree.modeling.parameters import NGRAM_TABLE, Parameters
from ktiree.tables.targets import Target


@dataclass
class Kernels:
    """What `modules/model_kernels.mlir` leaves out, to compile faster, unless one of the model's blocks adds it."""

    files: set[str] = field(default_factory=set)
    activations: set[str] = field(default_factory=set)
    has_biases: bool = False  # In MLPs or experts.
    has_sinks: bool = False
    has_router_bias: bool = False
    route_score: str = "sigmoid"

    def render(self, parameters: Parameters, target: Target, *, sparse: bool) -> str:
        packings, lookups = parameters.packings, {"embed": "embedding", "ngram_rows": NGRAM_TABLE}
        return templates.render(
            "model_kernels",
            target,
            {packing.layout for packing in packings.values()},
            lookups={kernel: packings[name].layout for kernel, name in lookups.items() if name in packings},
            sparse=sparse,
            **vars(self),
        )
