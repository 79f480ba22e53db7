"""Qwen3 MoE: Qwen3's attention, and routed experts without a shared one."""

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Flag
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.spec import ModelSpec

from . import qwen2, qwen2_moe, qwen3


class Config(qwen2.Config, qwen2_moe.ExpertsConfig):
    attention_bias: Flag = False

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.use_sliding_window else 0


def spec(c: Config) -> ModelSpec:
    c = c.replace(shared_expert_intermediate_size=0)  # transformers ignores it in this family.
    return c.model(
        c.layer(qwen3.attention(c, i, c.attention_bias), qwen2_moe.feed_forward(c, i)) for i in c.layer_indices
    )


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, norm_topk_prob=m.get("expert_weights_norm", True))


FAMILY = Family(["qwen3_moe"], Config, spec, gguf=Gguf("qwen3moe", config_from_gguf))
