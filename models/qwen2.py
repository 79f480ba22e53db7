"""Dense Qwen2 and Qwen2.5: attention biases, and optionally a sliding window in the later layers."""

from ktiree.checkpoints.config import AttentionType, DecoderConfig, window_for
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Count, Flag, Length
from ktiree.modeling.layers import Attention
from ktiree.modeling.spec import ModelSpec


class Config(DecoderConfig):
    use_sliding_window: Flag = False
    sliding_window: Length | None = 4096
    max_window_layers: Count = 28
    layer_types: list[AttentionType] | None = None

    def window(self, layer: int) -> int:
        size = (self.sliding_window or 0) if self.use_sliding_window else 0
        if self.layer_types:
            return window_for(self.layer_types[layer], size)
        return size if self.is_sliding_by_default(layer) else 0

    def is_sliding_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


def attention(c: Config, layer: int, bias: bool = True) -> Attention:
    return Attention(**c.heads, rope=c.build_rope(), qkv_bias=bias, sliding_window=c.window(layer))


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(attention(c, layer), c.mlp()) for layer in c.layer_indices)


FAMILY = Family(["qwen2"], Config, spec, gguf=Gguf("qwen2", lambda m: m.config(Config)))
