"""Qwen3-VL's text model, which is Qwen3 MoE. `qwen3_vl.py` has its tower."""

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.spec import ModelSpec

from . import qwen3_moe


class Config(qwen3_moe.Config):
    rope_theta: Theta | None = 500000.0


def spec(c: Config) -> ModelSpec:
    return qwen3_moe.spec(c.replace(norm_topk_prob=True))  # transformers ignores that key in this family.


def config_from_gguf(m: Metadata) -> Config:
    m.get("rope.dimension_sections", None)  # The tower reads it.
    m.expect("expert_weights_norm", True)
    return m.config(Config)


FAMILY = Family(["qwen3_vl_moe", "qwen3_vl_moe_text"], Config, spec, gguf=Gguf("qwen3vlmoe", config_from_gguf))
