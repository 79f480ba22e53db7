"""gpt-oss: a sliding window in every second layer, attention sinks, biases throughout, and a clamped activation."""

from typing import Any, ClassVar

from ktiree.checkpoints.config import AttentionType, DecoderConfig, every_nth_is_full, window_for
from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, Flag, HeadDim, Length, NonNegative, Positive, Size, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.checkpoints.rope_parameters import Theta
from ktiree.modeling.layers import Attention, MoE, SoftmaxRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import Layer, ModelSpec
from ktiree.tables.activations import Activation, named_activation
from ktiree.utils.arguments import require
from ktiree.weights.stored_tensor import StoredTensor


class Config(DecoderConfig):
    default_rope: ClassVar = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}

    head_dim: HeadDim = 64
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 150000.0
    attention_bias: Flag = True
    sliding_window: Length = 128
    layer_types: list[AttentionType] | None = None
    num_local_experts: ExpertCount = named("num_local_experts", "num_experts")
    num_experts_per_tok: Size = named("num_experts_per_tok", "experts_per_token")
    swiglu_limit: NonNegative = 7.0
    swiglu_alpha: Positive = 1.702

    @property
    def activation(self) -> Activation:
        return named_activation("swiglu_oai", self.swiglu_limit or None, self.swiglu_alpha)  # hidden_act says SiLU.


def spec(c: Config) -> ModelSpec:
    def layer(kind: str) -> Layer:
        bias, window = c.attention_bias, window_for(kind, c.sliding_window)
        attention = Attention(**c.heads, rope=rope, qkv_bias=bias, output_bias=bias, sliding_window=window, sinks=True)
        return c.layer(attention, MoE(router=router, expert=c.mlp(bias=True)))

    rope = c.build_rope()
    router = SoftmaxRouter(num_experts=c.num_local_experts, top_k=c.num_experts_per_tok, renormalize=True, bias=True)
    return c.model(map(layer, c.layer_types or every_nth_is_full(2, c.layer_indices)))


def config_from_gguf(m: Metadata) -> Config:
    m.setdefault("rope.scaling.yarn_truncate", False)
    m.get("feed_forward_length", None)
    return m.config(
        Config,
        intermediate_size=m.get("expert_feed_forward_length"),
        sliding_window=m.get("attention.sliding_window"),
        layer_types=m.layer_types("attention.sliding_window_pattern", "sliding_attention", 2),
    )


def from_ollama(keys: dict[str, Any]) -> dict[str, Any]:
    scaling = "gpt-oss.rope.scaling.type"
    return {scaling: keys.get(scaling, "yarn"), "tokenizer.ggml.pre": "gpt-4o"}


def rename(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    is_early = "blk.0.attn_out.weight" in stored and "blk.0.ffn_gate_exps.weight" not in stored
    require(not is_early, "Ollama's first files of this model are not supported; pull it again")
    return {name.replace(".attn_out.", ".attn_output."): tensor for name, tensor in stored.items()}


TENSORS = TensorMap({"sinks": ".self_attn.sinks", "router": ".mlp.router"})
GGUF = Gguf("gpt-oss", config_from_gguf, rename=rename, ollama={"gptoss": from_ollama})
FAMILY = Family(["gpt_oss"], Config, spec, TENSORS, GGUF, expert_activation="swiglu_oai", gate_up_interleaved=True)
