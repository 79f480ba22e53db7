"""Gemma 3: norms on both sides of each block, and a sliding window with its own RoPE in five layers of six."""

from typing import Annotated

from pydantic import Field

from ktiree.checkpoints.config import AttentionType, DecoderConfig, every_nth_is_full, window_for
from ktiree.checkpoints.family import Family
from ktiree.checkpoints.fields import Flag, HeadDim, LayerCount, Length, NonNegative, Off, Positive, Size, TokenId
from ktiree.checkpoints.rope_parameters import RopeParameters, Theta
from ktiree.modeling.layers import Attention
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Block, Layer, ModelSpec
from ktiree.tables.activations import Activation, name_in_config, named_activation


class Config(DecoderConfig):
    """The multimodal checkpoints leave out every key that has its default, sizes included."""

    vocab_size: Annotated[TokenId, Field(ge=1)] = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadDim = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Annotated[Length, Field(ge=1)] = 131072
    tie_word_embeddings: Flag = True
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 10000.0
    query_pre_attn_scalar: Positive = 256
    attention_bias: Flag = False
    sliding_window: Length | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[AttentionType] | None = None
    final_logit_softcapping: NonNegative | None = None
    attn_logit_softcapping: Off = None
    use_bidirectional_attention: Off = False

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("hidden_activation", self.hidden_activation))


def spec(c: Config) -> ModelSpec:
    def layer(kind: str) -> Layer:
        # transformers 4 wrote one rope_theta and rope_scaling, which apply only to the full-attention layers.
        is_full = kind == "full_attention"
        own = c.replace(rope_theta=c.rope_theta if is_full else c.rope_local_base_freq)
        attention = Attention(
            **c.heads,
            rope=c.build_rope(
                own.rope_for(kind) or (own.rope if is_full else RopeParameters(rope_theta=own.rope_theta))
            ),
            scale=c.query_pre_attn_scalar**-0.5,
            qkv_bias=c.attention_bias,
            output_bias=c.attention_bias,
            qk_norm=c.norm,
            sliding_window=window_for(kind, c.sliding_window),
        )
        return Layer(tuple(Block(op, pre_norm=c.norm, post_norm=c.norm) for op in (attention, c.mlp())))

    layers = map(layer, c.layer_types or every_nth_is_full(c.sliding_window_pattern, c.layer_indices))
    return c.model(layers, embedding_multiplier=c.hidden_size**0.5, logits_softcap=c.final_logit_softcapping or 0.0)


NAMES = {
    "attention_post_norm": ".post_attention_layernorm",
    "ffn_norm": ".pre_feedforward_layernorm",
    "ffn_post_norm": ".post_feedforward_layernorm",
}
FAMILY = Family(["gemma3_text", "gemma3"], Config, spec, TensorMap(NAMES, norms_add_one=True))
