"""MiMo-V2: short sliding windows with sinks in five layers of six, and values that are narrower than the keys."""

from typing import Literal

from ktiree.checkpoints.config import AttentionType, window_for
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import Count, Flag, HeadDim, Length, Off, Positive, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import MLP, Attention, MoE
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.utils.arguments import require

from . import deepseek_v3


class Config(deepseek_v3.ExpertsConfig):
    num_key_value_heads: Size = 4
    head_dim: HeadDim = 192
    v_head_dim: HeadDim = 128
    rms_norm_eps: Positive = named("rms_norm_eps", "layernorm_epsilon", default=1e-5)
    rope_theta: Theta | None = 5e6
    partial_rotary_factor: Positive | None = 0.334
    attention_bias: Off = False
    attention_value_scale: Positive | None = 0.707
    sliding_window: Length = 129
    layer_types: list[AttentionType] | None = None
    n_shared_experts: Count | None = 0  # type: ignore[assignment]
    routed_scaling_factor: Positive | None = 1.0  # type: ignore[assignment]
    norm_topk_prob: Flag = True
    n_group: Size = 1
    topk_group: Size = 1
    first_k_dense_replace: Count = 1
    # Only the published config has these.
    sliding_window_size: Length | None = None  # It does not count the token itself.
    hybrid_layer_pattern: list[Flag] | None = None  # True for a sliding layer.
    moe_layer_freq: list[Flag] | None = None
    swa_num_key_value_heads: Size | None = None
    swa_rope_theta: Theta = 10000.0
    add_swa_attention_sink_bias: Flag = True
    add_full_attention_sink_bias: Flag = False
    scoring_func: Literal["sigmoid"] | None = None

    def kind(self, layer: int) -> AttentionType:
        if self.layer_types:
            return self.layer_types[layer]
        is_sliding = self.hybrid_layer_pattern[layer] if self.hybrid_layer_pattern else layer and (layer + 1) % 6
        return "sliding_attention" if is_sliding else "full_attention"


def attention(c: Config, kind: AttentionType) -> Attention:
    heads, rope, is_sliding = c.heads, c.rope_for(kind), kind == "sliding_attention"
    if is_sliding:
        heads["num_kv_heads"] = c.swa_num_key_value_heads or 2 * c.num_key_value_heads
        rope = rope or c.rope.replace(rope_theta=c.swa_rope_theta)
    return Attention(
        **heads,
        rope=c.build_rope(rope, partial=True),
        value_head_dim=c.v_head_dim,
        value_scale=c.attention_value_scale or 1.0,
        sliding_window=window_for(
            kind, c.sliding_window if c.sliding_window_size is None else c.sliding_window_size + 1
        ),
        sinks=c.add_swa_attention_sink_bias if is_sliding else c.add_full_attention_sink_bias,
    )


def feed_forward(c: Config, layer: int) -> MLP | MoE:
    c = c.replace(routed_scaling_factor=c.routed_scaling_factor or 1.0)
    if c.moe_layer_freq and not c.mlp_layer_types:
        return deepseek_v3.experts(c) if c.moe_layer_freq[layer] else c.mlp()
    return deepseek_v3.feed_forward(c, layer)


def spec(c: Config) -> ModelSpec:
    for key in ("hybrid_layer_pattern", "moe_layer_freq"):
        require(
            not (listed := getattr(c, key)) or len(listed) >= c.num_hidden_layers,
            f"{key} must have an entry for each layer",
        )
    return c.model(c.layer(attention(c, c.kind(layer)), feed_forward(c, layer)) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(attention(c, "sliding_attention"), c.mlp(), reads_residual=True)


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("expert_weights_norm", True)
    is_sliding, with_sinks = m.per_layer("attention.sliding_window_pattern"), m.layers_with("attn_sinks.weight")
    full, sliding = (m.heads_where([bool(each) == wanted for each in is_sliding]) for wanted in (False, True))
    return m.config(
        Config,
        **full,
        swa_num_key_value_heads=sliding["num_key_value_heads"],
        head_dim=m.get("attention.key_length"),
        v_head_dim=m.get("attention.value_length"),
        attention_value_scale=m.get("attention.value_scale", None),
        hybrid_layer_pattern=is_sliding,
        sliding_window=m.get("attention.sliding_window"),
        swa_rope_theta=m.get("rope.freq_base_swa", 10000),
        add_swa_attention_sink_bias=any(is_sliding[layer] for layer in with_sinks),
        add_full_attention_sink_bias=not all(is_sliding[layer] for layer in with_sinks),
        moe_layer_freq=[layer not in m.dense_layers for layer in range(len(is_sliding))],
    )


NAMES: TensorNames = {
    "sinks": [".self_attn.attention_sink_bias", ".self_attn.sinks"],
    "query_key_value": ".self_attn.qkv_proj",
}
MTP_NAMES = {"ffn_norm": ".pre_mlp_layernorm", "final_norm": ".final_layernorm"}
MTP = Mtp(draft_head, MTP_NAMES, "model.mtp.layers.", {"final_norm": [".nextn.shared_head_norm", ".layer_output_norm"]})
GGUF = Gguf("mimo2", config_from_gguf)
FAMILY = Family(["mimo_v2_flash", "mimo_v2"], Config, spec, TensorMap(NAMES, qkv_by_rank=True), GGUF, mtp=MTP)
