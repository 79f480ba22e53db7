"""Dense IBM Granite: Llama with four scalar multipliers."""

from typing import Any

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Positive
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Op
from ktiree.modeling.spec import Layer, ModelSpec

from . import llama


class Config(llama.Config):
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def model(c: Config, layers: list[Layer]) -> ModelSpec:
    return c.model(
        layers,
        embedding_multiplier=c.embedding_multiplier,
        residual_multiplier=c.residual_multiplier,
        logits_divisor=c.logits_scaling,
    )


def spec(c: Config, ffn: Op | None = None) -> ModelSpec:
    layer = c.layer(llama.attention(c, c.attention_multiplier), ffn or c.mlp(bias=c.mlp_bias))
    return model(c, [layer] * c.num_hidden_layers)


def gguf_values(m: Metadata) -> dict[str, Any]:
    return {
        "attention_multiplier": m.get("attention.scale", 0) or max(m.size("attention.key_length"), 1) ** -0.5,
        "embedding_multiplier": m.get("embedding_scale", 1),
        "residual_multiplier": m.get("residual_scale", 1),
        "logits_scaling": m.get("logit_scale"),
    }


def config_from_gguf(m: Metadata) -> Config:
    m.expect("rope.scaling.finetuned", True)  # llama.cpp takes false to mean that there is no RoPE.
    return m.config(Config, **gguf_values(m))


PRE_TOKENIZERS = {"refact": "gpt-2"}  # The converter takes it for Refact's, but Granite does not cut at digits.
GGUF = Gguf("granite", config_from_gguf, llama.GGUF_TENSORS, pre_tokenizers=PRE_TOKENIZERS)
FAMILY = Family(["granite"], Config, spec, gguf=GGUF)
