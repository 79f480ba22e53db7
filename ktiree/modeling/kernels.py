"""Renders the kernels of a model's module."""

from dataclasses import dataclass, field

from ktiree.compiler import templates
from ktiree.modeling.parameters import Parameters
from ktiree.tables.targets import Target


@dataclass
class Kernels:
    """The functions of `ops/elementwise.mlir` that a model's blocks have compiled into its microkernels."""

    activations: set[str] = field(default_factory=set)
    route_score: str = "sigmoid"

    def render(self, parameters: Parameters, target: Target) -> str:
        layouts = {packing.layout for packing in parameters.packings.values()}
        return templates.render("model_kernels", target, layouts, in_model=True, **vars(self))
