"""Step-3.5 and 3.7: sliding layers with more heads, a gate for each head, and a SwiGLU that some layers clamp."""

import dataclasses
from typing import Any, Literal

from pydantic import model_validator

from ktiree.checkpoints.config import AttentionType, DecoderConfig, window_for
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import ExpertCount, HeadDim, Length, NonNegative, Off, Positive, Section, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import MLP, Attention, MoE, MtpProjection, Rope, SigmoidRouter
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.tables.activations import named_activation
from ktiree.utils.arguments import require


class SlidingHeads(Section):
    num_attention_heads: Size | None = None
    num_attention_groups: Size | None = None


class Config(DecoderConfig):
    """In the published config, each list goes on with the layers for multi-token prediction."""

    num_key_value_heads: Size = named("num_key_value_heads", "num_attention_groups", default=8)
    head_dim: HeadDim = 128
    rms_norm_eps: Positive = 1e-5
    query_pre_attn_scalar: Positive | None = None
    attention_bias: Off = False
    mlp_bias: Off = False
    use_qk_norm: Literal[True] = True
    use_head_wise_attn_gate: Literal[True] = True
    sliding_window: Length | None = None
    num_sliding_attention_heads: Size | None = None
    attention_other_setting: SlidingHeads | None = None
    per_layer_config: dict[str, dict[Literal["num_attention_heads"], Size]] | None = None  # It repeats those two.
    attention_kinds: list[AttentionType] | None = named("attention_kinds", "layer_types", default=None)
    mtp_kinds: list[AttentionType] | None = named("mtp_kinds", "mtp_layer_types", default=None)
    rope_thetas: list[Theta] | None = None
    partial_rotary_factors: list[Positive] | None = None
    n_routed_experts: ExpertCount = named("n_routed_experts", "moe_num_experts", "num_local_experts")
    num_experts_per_tok: Size = named("num_experts_per_tok", "moe_top_k")
    moe_intermediate_size: Size
    share_expert_dim: Size = named("share_expert_dim", "share_expert_dims", default=1280)
    moe_router_scaling_factor: Positive = 1.0
    moe_router_activation: Literal["sigmoid"] = "sigmoid"
    norm_expert_weight: Literal[True] = True
    ffn_kinds: list[Literal["dense", "sparse"]] | None = named("ffn_kinds", "mlp_layer_types", default=None)
    moe_layers_enum: str | list[int] | None = None
    swiglu_limits: list[NonNegative | None] | None = None
    swiglu_limits_shared: list[NonNegative | None] | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, given: dict[str, Any]) -> dict[str, Any]:
        own = {"attention_kinds": given["layer_types"], "layer_types": None} if given.get("layer_types") else {}
        if isinstance(given.get("rope_theta"), list):
            own |= {"rope_thetas": given["rope_theta"], "rope_theta": None}
        return given | own

    def kind(self, layer: int) -> AttentionType:
        kinds = [*(self.attention_kinds or ["full_attention"] * self.num_hidden_layers), *(self.mtp_kinds or [])]
        require(len(kinds) >= self.num_hidden_layers, "layer_types must have an entry for each layer")
        return kinds[min(layer, len(kinds) - 1)]

    def has_experts(self, layer: int) -> bool:
        if self.ffn_kinds:
            return self.ffn_kinds[layer : layer + 1] == ["sparse"]
        listed = self.moe_layers_enum
        return layer >= 3 if listed is None else str(layer) in str(listed).strip("[]").replace(" ", "").split(",")


def at(values: list[Any] | None, layer: int) -> Any:
    return values[layer] if values and layer < len(values) else None


def build_rope(c: Config, kind: AttentionType) -> Rope:
    if not (rope := c.rope_for(kind)):
        first = next((layer for layer in c.layer_indices if c.kind(layer) == kind), 0)
        rope = c.rope if kind == "full_attention" else c.rope.replace(rope_type="default")
        theta, share = at(c.rope_thetas, first) or rope.rope_theta, at(c.partial_rotary_factors, first)
        rope = rope.replace(rope_theta=theta, partial_rotary_factor=share)
    return c.build_rope(rope, partial=True)


def attention(c: Config, layer: int) -> Attention:
    heads, kind, other = c.heads, c.kind(layer), c.attention_other_setting or SlidingHeads()
    if kind == "sliding_attention":
        heads["num_heads"] = c.num_sliding_attention_heads or other.num_attention_heads or heads["num_heads"]
        heads["num_kv_heads"] = other.num_attention_groups or heads["num_kv_heads"]
    scale, window = (c.query_pre_attn_scalar or c.head_dim) ** -0.5, window_for(kind, c.sliding_window)
    return Attention(
        **heads, rope=build_rope(c, kind), scale=scale, qk_norm=c.norm, sliding_window=window, head_gate=True
    )


def mlp(c: Config, size: int | None, limit: float | None) -> MLP:
    return dataclasses.replace(c.mlp(size), activation=named_activation("swiglu_step" if limit else "silu", limit))


def feed_forward(c: Config, layer: int) -> MLP | MoE:
    limit, shared_limit = at(c.swiglu_limits, layer), at(c.swiglu_limits_shared, layer)
    if not c.has_experts(layer):
        return mlp(c, None, shared_limit)
    top_k, scale = c.num_experts_per_tok, c.moe_router_scaling_factor
    router = SigmoidRouter(num_experts=c.n_routed_experts, top_k=top_k, renormalize=True, scale=scale)
    shared = mlp(c, c.share_expert_dim, shared_limit)
    return MoE(router=router, expert=mlp(c, c.moe_intermediate_size, limit), shared_expert=shared)


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(attention(c, layer), feed_forward(c, layer)) for layer in c.layer_indices)


def draft_head(c: Config) -> DraftHead:
    layer, projection = c.num_hidden_layers, MtpProjection(norm=c.norm, has_own_head=True)
    ops = attention(c, layer), mlp(c, None, at(c.swiglu_limits_shared, layer))
    return c.mtp_head(*ops, projection=projection, reads_residual=True)


def config_from_gguf(m: Metadata) -> Config:
    m.expect("expert_weights_norm", True)
    m.get("leading_dense_block_count", None)
    is_sliding, head_dim, rope = (
        m.listed("attention.sliding_window_pattern"),
        m.size("attention.key_length"),
        m.rope_parameters(),
    )
    full, sliding = (m.heads_where([bool(each) == wanted for each in is_sliding]) for wanted in (False, True))
    # Full attention rotates half of each head, and only it is scaled. Its factors are padded with ones.
    factors = rope.get("freq_factors", [])[: head_dim // 4] or None
    ropes = {"full_attention": rope | {"rotary_dim": head_dim // 2, "freq_factors": factors}}
    ropes["sliding_attention"] = {"rope_theta": m.get("rope.freq_base_swa", 10000)}
    return m.config(
        Config,
        **full,
        attention_other_setting={
            "num_attention_heads": sliding["num_attention_heads"],
            "num_attention_groups": sliding["num_key_value_heads"],
        },
        attention_kinds=["sliding_attention" if each else "full_attention" for each in is_sliding],
        sliding_window=m.get("attention.sliding_window"),
        rope_parameters=ropes,
        share_expert_dim=m.get("expert_shared_feed_forward_length"),
        moe_router_scaling_factor=m.get("expert_weights_scale", 1),
        moe_layers_enum=m.layers_with("ffn_gate_inp.weight"),
        swiglu_limits=m.listed("swiglu_clamp_exp", 0),
        swiglu_limits_shared=m.listed("swiglu_clamp_shexp", 0),
    )


NAMES: TensorNames = {  # As StepFun publishes them, and as transformers holds them.
    "head_gate": ".self_attn.g_proj",
    "router": [".moe.gate", ".mlp.gate"],
    "route_bias": [".moe.router_bias", ".mlp.gate.e_score_correction_bias"],
    **{
        f"shared_{role}": [f".share_expert.{role}_proj", f".mlp.shared_experts.{role}_proj"]
        for role in ("gate", "up", "down")
    },
}
MTP_NAMES = {"final_norm": ".transformer.shared_head.norm", "head": ".transformer.shared_head.output"}
MTP = Mtp(draft_head, MTP_NAMES, gguf_names={"head": ".nextn.shared_head_head"})
GGUF = Gguf("step35", config_from_gguf, TensorMap({"head_gate": ".attn_gate"}))
FAMILY = Family(["step3p5", "step3p7"], Config, spec, TensorMap(NAMES, norms_add_one=True), GGUF, mtp=MTP)
