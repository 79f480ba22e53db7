"""Dense Mistral: Llama with a sliding window. Its GGUF files are Llama's."""

from ktiree.checkpoints.config import AttentionType, DecoderConfig, window_for
from ktiree.checkpoints.family import Family
from ktiree.checkpoints.fields import Length, Size
from ktiree.modeling.layers import Attention
from ktiree.modeling.spec import ModelSpec


class Config(DecoderConfig):
    num_key_value_heads: Size | None = 8
    sliding_window: Length | None = 4096
    layer_types: list[AttentionType] | None = None


def spec(c: Config) -> ModelSpec:
    windows = [window_for(each, c.sliding_window) for each in c.layer_types or []]
    return c.model(
        c.layer(Attention(**c.heads, rope=c.build_rope(), sliding_window=window), c.mlp())
        for window in windows or [c.sliding_window or 0] * c.num_hidden_layers
    )


FAMILY = Family(["mistral", "ministral"], Config, spec)
