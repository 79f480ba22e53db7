"""The experts' activation in each of llama.cpp's architectures, for `MoE.from_checkpoint`. Many have no family."""

from typing import Any

from ktiree.checkpoints.gguf.files import own_keys
from ktiree.checkpoints.gguf.overrides import MissingKeyError

_CLAMP_BEFORE_SILU = ("deepseek4", "deepseek41", "glm5-next", "hy_v4", "maple")  # As `swiglu_limit` does.
_SILU = (
    *_CLAMP_BEFORE_SILU,
    *("llama", "llama4", "mistral3", "mistral4", "granitemoe", "granitehybrid", "olmoe", "phimoe", "dbrx", "arctic"),
    *("qwen2moe", "qwen3moe", "qwen3next", "qwen3vlmoe", "qwen35moe", "qwen4exp", "glm4moe", "glm-dsa", "jamba"),
    *("deepseek", "deepseek2", "deepseek32", "kimi-linear", "minimax-01", "minimax-m2", "mimo2", "step35", "dots1"),
    *("bailingmoe", "bailingmoe2", "bailingmoe3", "ernie4_5-moe", "hunyuan-moe", "exaone-moe", "lfm2moe", "afmoe"),
)
_OTHERS = {
    **dict.fromkeys(("gemma4", "grok", "nomic-bert-moe"), "gelu_tanh"),
    **dict.fromkeys(("gpt-oss", "minimax-m3"), "swiglu_oai"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "relu2"),
    **dict.fromkeys(("kimi-k3", "kimi-k31", "inkling2", "inkling2_loop"), "situ"),
    "smallthinker": "relu",
}


def expert_activation(metadata: dict[str, Any], layer: int) -> tuple[Any, Any]:
    """Returns the activation's name, and its limit if it has one. Neither is checked."""
    architecture, own = str(metadata.get("general.architecture")), own_keys(metadata)
    limit = own.get("swiglu_clamp_exp", own.get("swiglu_clamp"))
    if isinstance(limit, list):
        limit = limit[layer] if layer < len(limit) else None
    name = own.get("hidden_activation", _OTHERS.get(architecture))
    if name is not None:
        return name, limit
    if architecture not in _SILU:
        reason = ", and ktiree does not know the activation of this architecture"
        raise MissingKeyError(f"{architecture}.hidden_activation", reason)
    return "swiglu_step" if limit and architecture not in _CLAMP_BEFORE_SILU else "silu", limit
