"""Corrects what earlier releases wrote wrongly into a bundle's description of its model."""

import dataclasses
import math

from ktiree.bundles.manifest import Manifest
from ktiree.modeling.mixer_specs import LatentAttention
from ktiree.modeling.spec import LayerSpec, SoftmaxRouter


def with_mistral4_scale(manifest: Manifest) -> Manifest:
    """Takes YaRN's factor out of Mistral Small 4's attention scale, in a bundle that has no `identity.json`.

    Among such bundles, no other family has latent attention together with softmax routing or a query temperature.
    """
    model = manifest.contents.model
    has_softmax_router = any(isinstance(ffn.router, SoftmaxRouter) for ffn in model.routed_layers.values())

    def corrected(layer: LayerSpec) -> LayerSpec:
        mixer = layer.mixer
        if not (isinstance(mixer, LatentAttention) and (has_softmax_router or mixer.query_growth)):
            return layer
        scale = (mixer.plain_dim + mixer.rope.channels) ** -0.5
        if math.isclose(scale, mixer.scale):
            return layer
        return dataclasses.replace(layer, mixer=dataclasses.replace(mixer, scale=scale))

    layers = tuple(map(corrected, model.layers))
    if layers == model.layers:
        return manifest
    contents = dataclasses.replace(manifest.contents, model=dataclasses.replace(model, layers=layers))
    return dataclasses.replace(manifest, contents=contents)
