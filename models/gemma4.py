"""Gemma 4: norms on both sides of each block, and a sliding window in most layers. The others have wider heads."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from ktiree.checkpoints.config import AttentionType, DecoderConfig, every_nth_is_full, window_for
from ktiree.checkpoints.family import Assistant, Family, Gguf
from ktiree.checkpoints.fields import Count, ExpertCount, Flag, HeadDim, Length, NonNegative, Off, Section, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import AssistantProjection, Attention, CrossAttention, Op, ParallelMoE, SoftmaxRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Block, DraftHead, Layer, ModelSpec
from ktiree.tables.activations import Activation, name_in_config, named_activation
from ktiree.utils.arguments import require
from ktiree.weights.gguf_types import SCALED_TYPES
from ktiree.weights.stored_tensor import StoredTensor


class FullLayerSizes(Section, extra="forbid"):
    head_dim: HeadDim | None = None
    num_key_value_heads: Size | None = None


class Config(DecoderConfig):
    default_rope: ClassVar = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 1e4},
    }

    head_dim: HeadDim = 256
    num_key_value_heads: Size = 4
    global_head_dim: HeadDim = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, FullLayerSizes] | None = None  # transformers writes this in place of those two.
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: Flag = True
    final_logit_softcapping: NonNegative | None = None
    attention_bias: Flag = False
    attention_k_eq_v: Flag = False
    sliding_window: Length = 512
    layer_types: list[AttentionType] | None = None
    enable_moe_block: Flag = False
    num_experts: ExpertCount | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None
    expert_intermediate_size: Size | None = None
    per_expert_scale: Flag = True  # A GGUF file may have folded it into the experts' own scales.
    hidden_size_per_layer_input: Off = 0
    num_kv_shared_layers: Off = 0
    use_bidirectional_attention: Literal["vision"] | None = None

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("hidden_activation", self.hidden_activation))


class AssistantConfig(Config):
    num_kv_shared_layers: Count = 0  # type: ignore[assignment]


def attention(c: Config, kind: str) -> Attention:
    kv_heads, head_dim = full_layer_sizes(c) if kind == "full_attention" else (c.num_key_value_heads, c.head_dim)
    require(rope := c.rope_for(kind), f"rope_parameters must have settings for {kind}")
    return Attention(
        num_heads=c.num_attention_heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rope=c.build_rope(rope, head_dim),
        scale=1.0,
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        qk_norm=c.norm,
        value_norm=c.norm,
        values_are_keys=c.attention_k_eq_v and kind == "full_attention",
        sliding_window=window_for(kind, c.sliding_window),
    )


def full_layer_sizes(c: Config) -> tuple[int, int]:
    if not c.per_layer_config:
        return c.num_global_key_value_heads or c.num_key_value_heads, c.global_head_dim
    sizes = next(iter(c.per_layer_config.values()))
    full = {str(layer).lstrip("0"): sizes for layer, kind in enumerate(c.layer_types or []) if kind == "full_attention"}
    given = {layer.lstrip("0"): each for layer, each in c.per_layer_config.items()}
    require(given == full, "per_layer_config is supported only if it gives the same heads to all full-attention layers")
    return sizes.num_key_value_heads or c.num_key_value_heads, sizes.head_dim or c.head_dim


def feed_forward(c: Config) -> Block:
    if not c.enable_moe_block:
        return Block(c.mlp(), pre_norm=c.norm, post_norm=c.norm)
    experts, top_k = c.num_experts or 0, c.top_k_experts or 0
    require(experts and top_k, "num_experts or top_k_experts is missing")
    router = SoftmaxRouter(num_experts=experts, top_k=top_k, renormalize=True, per_expert_scale=c.per_expert_scale)
    expert = c.mlp(c.moe_intermediate_size or c.expert_intermediate_size)
    return Block(ParallelMoE(router=router, expert=expert, shared_expert=c.mlp(), norm=c.norm), pre_norm=c.norm)


def layers(c: Config, mixer: Callable[[Config, str], Op]) -> tuple[Layer, ...]:
    kinds = [*(c.layer_types or every_nth_is_full(6, c.layer_indices))[:-1], "full_attention"]
    blocks = [Block(mixer(c, kind), pre_norm=c.norm, post_norm=c.norm) for kind in kinds]
    return tuple(Layer((block, feed_forward(c)), scales_output=True) for block in blocks)


def spec(c: Config) -> ModelSpec:
    softcap = c.final_logit_softcapping or 0.0
    return c.model(layers(c, attention), embedding_multiplier=c.hidden_size**0.5, logits_softcap=softcap)


def cross_attention(c: Config, kind: str) -> CrossAttention:
    own = attention(c, kind)
    return CrossAttention(
        num_heads=own.num_heads,
        head_dim=own.head_dim,
        rope=own.rope,
        scale=1.0,
        query_norm=c.norm,
        is_sliding=bool(own.sliding_window),
    )


def assistant(c: Config) -> DraftHead:
    """Its centroids are not read. They only choose rows of its output head, which the engine does for every head."""
    own = layers(c.replace(enable_moe_block=False), cross_attention)
    return DraftHead(hidden_size=c.hidden_size, layers=own, final_norm=c.norm, projection=AssistantProjection())


def config_from_gguf(m: Metadata) -> Config:
    kinds = m.layer_types("attention.sliding_window_pattern", "sliding_attention")
    counts = m.per_layer("attention.head_count_kv")
    kv_heads = dict(zip(kinds, counts, strict=False))
    require([kv_heads.get(kind) for kind in kinds] == counts, "head_count_kv must be the same in layers of one type")
    m.expect("hidden_activation", "gelu_pytorch_tanh")
    m.expect("rope.dimension_count_swa", m.get("attention.key_length_swa"), 0)
    sliding_rope = {"rope_theta": m.get("rope.freq_base_swa", 10000)}
    return m.config(
        Config,
        head_dim=m.get("attention.key_length_swa"),
        num_key_value_heads=kv_heads.get("sliding_attention", 1),
        global_head_dim=m.get("attention.key_length"),
        num_global_key_value_heads=kv_heads.get("full_attention"),
        rope_parameters={"full_attention": m.rope_parameters(), "sliding_attention": sliding_rope},
        final_logit_softcapping=m.get("final_logit_softcapping", 30),
        attention_k_eq_v=m.layers_with("attn_k.weight") != m.layers_with("attn_v.weight"),
        sliding_window=m.get("attention.sliding_window"),
        layer_types=kinds,
        enable_moe_block=m.has_experts,
        num_experts=m.get("expert_count", 0) or None,
        top_k_experts=m.get("expert_used_count") if m.has_experts else None,
        moe_intermediate_size=m.get("expert_feed_forward_length", 0) or None,
        per_expert_scale=bool(m.layers_with("expert_scales")),
    )


def rename(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """GGUF files name two of the router's vectors as if they were the scales of quantized matrices."""

    def renamed(name: str) -> str:
        name = name.replace("ffn_gate_inp.per_expert_scale", "expert_scales")  # As Ollama names it.
        matrix = stored.get(name.removesuffix("scale") + "weight")
        if matrix and matrix.gguf_type in SCALED_TYPES:  # Then it is such a scale too: the two have been multiplied.
            return name
        return name.replace("ffn_gate_inp.scale", "router_norm").replace("ffn_down_exps.scale", "expert_scales")

    return {renamed(name): tensor for name, tensor in stored.items()}


def from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    is_mislabelled = keys.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in keys
    return {"tokenizer.ggml.model": "gemma4"} if is_mislabelled else {}


NAMES = {  # In safetensors and in GGUF.
    "attention_post_norm": (".post_attention_layernorm", ".post_attention_norm"),
    "ffn_norm": (".pre_feedforward_layernorm", ".ffn_norm"),
    "ffn_post_norm": (".post_feedforward_layernorm", ".post_ffw_norm"),
    "layer_scale": (".layer_scalar", ".layer_output_scale"),
    "draft_projection": ("pre_projection", "nextn.pre_projection"),
    "draft_feedback": ("post_projection", "nextn.post_projection"),
    "router": (".router.proj", ".ffn_gate_inp"),
    "router_norm": (".router.scale", ".router_norm"),
    "expert_scales": (".router.per_expert_scale", ".expert_scales"),
    "experts_norm": (".pre_feedforward_layernorm_2", ".pre_ffw_norm_2"),
    "experts_post_norm": (".post_feedforward_layernorm_2", ".post_ffw_norm_2"),
    "shared_post_norm": (".post_feedforward_layernorm_1", ".post_ffw_norm_1"),
    **{f"shared_{role}": (f".mlp.{role}_proj", f".ffn_{role}") for role in ("gate", "up", "down")},
}
TENSORS, GGUF_TENSORS = (TensorMap({role: both[format] for role, both in NAMES.items()}) for format in (0, 1))
GGUF = Gguf("gemma4", config_from_gguf, GGUF_TENSORS, rename=rename, ollama={"gemma4": from_ollama})
ASSISTANT_GGUF = Gguf("gemma4-assistant", config_from_gguf, GGUF_TENSORS)
ASSISTANT = Assistant[Config](["gemma4_assistant"], AssistantConfig, assistant, TENSORS, ASSISTANT_GGUF)
FAMILY = Family(["gemma4", "gemma4_text"], Config, spec, TENSORS, GGUF, assistant=ASSISTANT)
