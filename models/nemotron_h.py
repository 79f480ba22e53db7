"""Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, or an MLP or experts without a gate."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ktiree.checkpoints.config import DecoderConfig
from ktiree.checkpoints.family import Family, Gguf, Mtp
from ktiree.checkpoints.fields import ExpertCount, Flag, HeadDim, NonNegative, Off, Positive, Size, SmallSize, named
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import Attention, LatentMoE, Mamba2, MoE, Op, Rope, SigmoidRouter
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import DraftHead, ModelSpec
from ktiree.tables.activations import Activation, name_in_config, named_activation

BY_LETTER = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
BlockType = Literal["linear_attention", "mamba", "full_attention", "attention", "moe", "mlp"]
NO_LIMIT = 1e30
# transformers 4 writes infinity as a bare word, and 5 as an object.
Limit = Annotated[
    NonNegative,
    BeforeValidator(lambda value: NO_LIMIT if value in (float("inf"), {"__float__": "Infinity"}) else value),
]
TimeStepLimit = Annotated[list[Limit], Field(min_length=2, max_length=2)]


class Config(DecoderConfig):
    layers_block_type: list[BlockType]
    num_key_value_heads: Size | None = 8
    head_dim: HeadDim = named("head_dim", "attention_head_dim", default=128)
    rms_norm_eps: Positive = named("rms_norm_eps", "layer_norm_epsilon", default=1e-5)
    mlp_hidden_act: str = "relu2"
    sliding_window: Off = None
    attention_bias: Off = False
    mlp_bias: Off = False
    use_bias: Off = False
    mamba_proj_bias: Off = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: HeadDim = 64
    ssm_state_size: HeadDim = 128
    n_groups: Size = named("mamba_n_groups", "n_groups", default=8)
    conv_kernel: SmallSize = named("mamba_d_conv", "conv_kernel", default=4)
    use_conv_bias: Flag = named("mamba_conv_bias", "use_conv_bias", default=True)
    time_step_limit: TimeStepLimit | None = named("mamba_dt_limit", "time_step_limit", default=None)
    n_routed_experts: ExpertCount = named("n_routed_experts", "num_local_experts", default=8)
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    norm_topk_prob: Flag = True
    routed_scaling_factor: Positive = 1.0
    n_group: Size = 1
    topk_group: Size = 1

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, given: dict[str, Any]) -> dict[str, Any]:
        kinds, pattern = given.get("layers_block_type"), given.get("hybrid_override_pattern")
        if kinds is None and isinstance(pattern, str):
            kinds = [BY_LETTER.get(letter, letter) for letter in pattern]
        return given | {"layers_block_type": kinds, "num_hidden_layers": len(kinds) if isinstance(kinds, list) else 1}

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("mlp_hidden_act", self.mlp_hidden_act), gated=False)


def time_step_limit(given: list[float] | None) -> tuple[float, float]:
    return (float(given[0]), float(given[1])) if given else (0.0, NO_LIMIT)


def experts(c: Config) -> MoE:
    router = SigmoidRouter(
        num_experts=c.n_routed_experts,
        top_k=c.num_experts_per_tok,
        renormalize=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
        n_group=c.n_group,
        topk_group=c.topk_group,
    )
    expert, shared = c.mlp(c.moe_intermediate_size), c.mlp(c.moe_shared_expert_intermediate_size)
    if c.moe_latent_size:
        return LatentMoE(router=router, expert=expert, shared_expert=shared, latent_size=c.moe_latent_size)
    return MoE(router=router, expert=expert, shared_expert=shared)


def block(c: Config, kind: BlockType) -> Op:
    if kind in ("moe", "mlp"):
        return experts(c) if kind == "moe" else c.mlp()
    if kind in ("full_attention", "attention"):
        return Attention(**c.heads, rope=Rope())
    return Mamba2(
        num_heads=c.mamba_num_heads,
        head_dim=c.mamba_head_dim,
        state_size=c.ssm_state_size,
        n_groups=c.n_groups,
        conv_kernel_size=c.conv_kernel,
        conv_bias=c.use_conv_bias,
        norm=c.norm,
        time_step_limit=time_step_limit(c.time_step_limit),
    )


def spec(c: Config) -> ModelSpec:
    return c.model(c.layer(block(c, kind)) for kind in c.layers_block_type)


def draft_head(c: Config) -> DraftHead:
    return c.mtp_head(block(c, "attention"), experts(c))


def mamba_sizes(m: Metadata) -> list[Any]:
    """Returns the heads, their size, the state's size, the groups, the taps, and whether those have a bias."""
    heads = m.size("ssm.time_step_rank")
    others = map(m.get, ("ssm.state_size", "ssm.group_count", "ssm.conv_kernel"))
    return [heads, m.size("ssm.inner_size") // max(heads, 1), *others, bool(m.layers_with("ssm_conv1d.bias"))]


def config_from_gguf(m: Metadata) -> Config:
    marks = {
        "ssm_in.weight": "mamba",
        "attn_output.weight": "attention",
        "ffn_gate_inp.weight": "moe",
        "ffn_up.weight": "mlp",
    }
    kinds = {layer: kind for tensor, kind in marks.items() for layer in m.layers_with(tensor)}
    for key in ("expert_count", "expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length"):
        if "moe" not in kinds.values():
            m.setdefault(key, 1)
    m.get("expert_shared_count", None)
    m.get("feed_forward_length", None)  # In a model with experts, the converter gives their size.
    if epsilon := m.get("attention.layer_norm_epsilon", None):  # Later files give it only under this name.
        m.setdefault("attention.layer_norm_rms_epsilon", epsilon)
    fields = "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel", "use_conv_bias"
    return m.config(
        Config,
        **dict(zip(fields, mamba_sizes(m), strict=True)),
        layers_block_type=[kinds.get(layer) for layer in range(len(m.per_layer("block_count")))],
        num_key_value_heads=m.where_used("attention.head_count_kv"),
        intermediate_size=m.weight_size("ffn_up") or 1,
        moe_shared_expert_intermediate_size=m.get("expert_shared_feed_forward_length"),
        moe_latent_size=m.get("moe_latent_size", 0) or m.weight_size("ffn_latent_in") or None,
    )


def mamba_names(module: str) -> dict[str, str]:
    parts = {"input": "in_proj", "convolution": "conv1d", "decay_rate": "A_log", "step_offset": "dt_bias", "skip": "D"}
    return {role: f"{module}.{part}" for role, part in (parts | {"output_norm": "norm"}).items()}


def experts_names(layer: str) -> dict[str, str]:
    return {
        "ffn_norm": f"{layer}.norm",
        "router": f"{layer}.mixer.gate",
        "route_bias": f"{layer}.mixer.gate.e_score_correction_bias",
        "latent_down": f"{layer}.mixer.fc1_latent_proj",
        "latent_up": f"{layer}.mixer.fc2_latent_proj",
        **{f"shared_{role}": f"{layer}.mixer.shared_experts.{role}_proj" for role in ("up", "down")},
    }


NAMES: TensorNames = {
    "embedding": ["model.embeddings", "model.embedding"],
    "final_norm": "model.norm_f",
    "attention_norm": ".norm",
    **{role: f".mixer.{role[0]}_proj" for role in ("query", "key", "value")},
    "output": [".mixer.o_proj", ".mixer.out_proj"],
    **{role: f".mixer.{role}_proj" for role in ("up", "down")},
    **mamba_names(".mixer"),
    **experts_names(""),
}
GGUF_NAMES: TensorNames = {  # The second names of the latents' are Ollama's.
    "ffn_norm": [".post_attention_norm", ".attn_norm"],
    "latent_down": [".ffn_latent_down", ".ffn_latent_in"],
    "latent_up": [".ffn_latent_up", ".ffn_latent_out"],
}
# The file has the head's two blocks as two layers.
MTP_NAMES = experts_names("mtp.layers.1") | {"experts": "mtp.layers.1", "final_norm": "mtp.layers.1.final_layernorm"}
MTP = Mtp(draft_head, MTP_NAMES, "mtp.layers.")
OTHER_ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_omni"), lambda keys: dict[str, Any]())
GGUF = Gguf("nemotron_h_moe", config_from_gguf, TensorMap(GGUF_NAMES), ollama=OTHER_ARCHITECTURES)
FAMILY = Family(["nemotron_h"], Config, spec, TensorMap(NAMES), GGUF, mtp=MTP)
