"""Qwen3.5 and 3.6 with routed experts, and a shared one that has a sigmoid gate."""

from typing import Any

from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Flag
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import DraftHead, Layer, ModelSpec

from . import qwen2_moe, qwen3_5


class Config(qwen3_5.Config, qwen2_moe.ExpertsConfig):
    norm_topk_prob: Flag = True


def layers(c: Config) -> list[Layer]:
    return [c.layer(qwen3_5.mixer(c, layer), qwen2_moe.feed_forward(c, layer)) for layer in c.layer_indices]


def spec(c: Config) -> ModelSpec:
    # transformers ignores these keys in this family.
    return c.model(layers(c.replace(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=None)))


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(qwen3_5.attention(c), qwen2_moe.experts(c))


def gguf_values(m: Metadata) -> dict[str, Any]:
    return qwen3_5.gguf_values(m) | {"norm_topk_prob": m.get("expert_weights_norm", True)}


NAMES = {**qwen3_5.NAMES, **qwen2_moe.NAMES}
MTP = Mtp(draft_head, qwen3_5.MTP_NAMES, "mtp.layers.")
GGUF = Gguf("qwen35moe", lambda m: m.config(Config, **gguf_values(m)))
FAMILY = Family(["qwen3_5_moe", "qwen3_5_moe_text"], Config, spec, TensorMap(NAMES, norms_add_one=True), GGUF, mtp=MTP)
