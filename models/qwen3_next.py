"""Qwen3-Next: Qwen3.5's forerunner, whose delta net has its projections fused, key head by key head."""

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec

from . import qwen3_5_moe


def spec(c: qwen3_5_moe.Config) -> ModelSpec:
    return c.model(qwen3_5_moe.layers(c))


def config_from_gguf(m: Metadata) -> qwen3_5_moe.Config:
    return m.config(qwen3_5_moe.Config, **qwen3_5_moe.gguf_values(m) | {"tiled_value_heads": False})


FUSED = {
    "mixed_and_output_gate_by_head": ".linear_attn.in_proj_qkvz",
    "beta_and_step_by_head": ".linear_attn.in_proj_ba",
}
TENSORS = TensorMap(qwen3_5_moe.NAMES | FUSED, norms_add_one=True)
GGUF = Gguf("qwen3next", config_from_gguf)
FAMILY = Family(["qwen3_next"], qwen3_5_moe.Config, spec, TENSORS, GGUF, mtp=qwen3_5_moe.MTP)
