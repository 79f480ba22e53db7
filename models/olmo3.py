"""OLMo 3: a norm after each block and none before it, and a sliding window in three layers of four."""

from ktiree.checkpoints.config import AttentionType, DecoderConfig, every_nth_is_full, window_for
from ktiree.checkpoints.family import Family
from ktiree.checkpoints.fields import Flag, Length, Positive
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Block, Layer, ModelSpec


class Config(DecoderConfig):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 500000.0
    attention_bias: Flag = False
    sliding_window: Length | None = 4096
    layer_types: list[AttentionType] | None = None


def spec(c: Config) -> ModelSpec:
    def layer(kind: str) -> Layer:
        # transformers 4 wrote one rope_scaling, which applies only to the full-attention layers.
        rope = c.rope_for(kind) or (c.rope if kind == "full_attention" else c.rope.replace(rope_type="default"))
        attention = Attention(
            **c.heads,
            rope=c.build_rope(rope),
            qkv_bias=c.attention_bias,
            output_bias=c.attention_bias,
            full_qk_norm=c.norm,
            sliding_window=window_for(kind, c.sliding_window),
        )
        return Layer((Block(attention, post_norm=c.norm), Block(c.mlp(), post_norm=c.norm)))

    return c.model(map(layer, c.layer_types or every_nth_is_full(4, c.layer_indices)))


NAMES = {"attention_post_norm": ".post_attention_layernorm", "ffn_post_norm": ".post_feedforward_layernorm"}
FAMILY = Family(["olmo3"], Config, spec, TensorMap(NAMES))
