"""Llama, and the dense models that share its architecture, such as SmolLM2."""

from typing import Any

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import Flag
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Attention
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec


class Config(DecoderConfig):
    attention_bias: Flag = False
    attention_out_bias: Flag | None = None  # A GGUF file may have this bias without the others, or the reverse.
    mlp_bias: Flag = False


def attention(c: Config, scale: float | None = None) -> Attention:
    output_bias = c.attention_bias if c.attention_out_bias is None else c.attention_out_bias
    return Attention(**c.heads, rope=c.build_rope(), scale=scale, qkv_bias=c.attention_bias, output_bias=output_bias)


def spec(c: Config) -> ModelSpec:
    return c.model([c.layer(attention(c), c.mlp(bias=c.mlp_bias))] * c.num_hidden_layers)


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, attention_out_bias=bool(m.layers_with("attn_output.bias")))


def from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    """Some files of Llama 3 do not name their pre-tokenizer."""
    tokens = keys.get("tokenizer.ggml.tokens")
    is_llama_3 = isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]
    is_unnamed = keys.get("tokenizer.ggml.pre") in (None, "", "default")
    return {"tokenizer.ggml.pre": "llama-bpe"} if is_llama_3 and is_unnamed else {}


GGUF_TENSORS = TensorMap(rope_interleaved=True)
GGUF = Gguf("llama", config_from_gguf, GGUF_TENSORS, has_experts=False, ollama={"llama": from_ollama})
FAMILY = Family(["llama"], Config, spec, gguf=GGUF)
