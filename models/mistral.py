"""Dense Mistral: Llama with a sliding window. Its GGUF files are Llama's, or `mistral3` if it came with a tower."""

from typing import Any

from ktiree.checkpoints.config import AttentionType, DecoderConfig, window_for
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Length, Size
from ktiree.modeling.layers import Attention
from ktiree.modeling.spec import ModelSpec

from . import llama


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


def from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    """Ministral 3's scale by position has another name there, by which it would not be refused."""
    changes = {"mistral3.attention.temperature_scale": keys.get("mistral3.rope.scaling_beta")}
    changes["tokenizer.ggml.pre"] = "tekken" if keys.get("tokenizer.ggml.pre") in (None, "", "default") else None
    return {key: value for key, value in changes.items() if value}


GGUF = Gguf(
    "mistral3", lambda m: m.config(Config, sliding_window=None), llama.GGUF_TENSORS, ollama={"mistral3": from_ollama}
)
FAMILY = Family(["mistral", "ministral"], Config, spec, gguf=GGUF)
