"""Gemma 4's vision tower. In the text model's sliding layers, all tokens of an image see each other."""

from typing import Any, Literal

from ktiree.checkpoints.fields import Flag, HeadDim, LayerCount, Off, Positive, Size, SmallSize
from ktiree.checkpoints.vision import (
    HALVES,
    Mmproj,
    Vision,
    VisionConfig,
    found_at,
    in_blocks,
)
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    AxialRope,
    FillTokens,
    ImageMarkers,
    Linear,
    Norm,
    Normalize,
    Pool,
    TableForEachAxis,
    VisionLayer,
    VisionTower,
)
from ktiree.modeling.vision.layer import COLUMN, ROW
from ktiree.modeling.vision.tower import MAX_BIDIRECTIONAL_TOKENS
from ktiree.utils.arguments import require


class Config(VisionConfig):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size | None = None
    head_dim: HeadDim | None = None
    hidden_act: str = found_at("hidden_activation", default="gelu_pytorch_tanh")
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = found_at("rope_parameters.rope_theta", default=100.0)
    pooling_kernel_size: SmallSize = 3
    position_embedding_size: Size = 10240
    standardize: Flag = False
    use_clipped_linears: Off = False
    attention_bias: Off = False
    do_normalize: Off = found_at("processor.do_normalize", default=False)  # type: ignore[assignment]
    max_soft_tokens: Size = found_at("processor.max_soft_tokens", default=280)
    use_bidirectional_attention: Literal["vision"] | None = found_at(
        "model.text_config.use_bidirectional_attention", default=None
    )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def tower(c: Config, model: ModelSpec) -> VisionTower:
    require(c.num_key_value_heads in (None, c.num_attention_heads), "each of the tower's heads must have its own keys")
    norm, is_bidirectional, merge = Norm(eps=c.rms_norm_eps), bool(c.use_bidirectional_attention), c.pooling_kernel_size
    tokens = min(c.max_soft_tokens, MAX_BIDIRECTIONAL_TOKENS) if is_bidirectional else c.max_soft_tokens
    rope = AxialRope.of([(axis, frequency) for axis in (COLUMN, ROW) for frequency in c.frequencies()])
    mlp = c.mlp(gated=True, bias=False)
    return c.tower(
        resize=FillTokens(max_tokens=tokens, resample=c.resample),
        image_mean=tuple(HALVES),  # The tower itself maps each pixel to 2x - 1.
        image_std=tuple(HALVES),
        merge_size=merge,
        patch_bias=False,
        position_table=TableForEachAxis(
            stored=c.position_embedding_size, used=min(c.position_embedding_size, tokens * merge)
        ),
        layer=VisionLayer(
            **c.heads, norm=norm, mlp=mlp, rope=rope, scale=1.0, qk_norm=True, value_norm=True, post_norms=True
        ),
        projector=(
            Pool(merge**2, c.standardize),
            Normalize("projector_norm", norm, has_weight=False),
            Linear("merger", model.hidden_size, bias=False),
        ),
        markers=ImageMarkers(placeholder="<|image|>", begin="<|image>", end="<image|>"),
        is_bidirectional=is_bidirectional,
    )


def channel_order(c: Config) -> tuple[int, ...]:
    return in_blocks(2, c.head_size // 4, c.head_size)


def tensors(c: Config) -> TensorMap:
    return TensorMap(NAMES, "vision_tower.encoder.layers.", channel_order=channel_order(c), patch_channels_last=True)


def gguf_values(file: Mmproj) -> dict[str, Any]:
    table = file.stored.get("v.position_embd.weight")
    return file.values(pooling_kernel_size="projector.scale_factor") | {
        "position_embedding_size": table.value_shape[1] if table and len(table.shape) == 3 else None,
        "standardize": bool(file.rows("v.std_bias")),
        "use_bidirectional_attention": "vision",  # No file says so, and it holds for every size that we load.
    }


def gguf_tensors(c: Config) -> TensorMap:
    names = {"pool_shift": "v.std_bias", "pool_scale": "v.std_scale", "merger": "mm.input_projection"}
    return TensorMap(names, channel_order=channel_order(c))


NAMES = {
    "patches": "vision_tower.patch_embedder.input_proj",
    "position_table": "vision_tower.patch_embedder.position_embedding_table",
    "attention_norm": ".input_layernorm",
    **{role: f".self_attn.{role[0]}_proj.linear" for role in ("query", "key", "value", "output")},
    **{f"{role}_norm": f".self_attn.{role[0]}_norm" for role in ("query", "key")},
    "attention_post_norm": ".post_attention_layernorm",
    "ffn_norm": ".pre_feedforward_layernorm",
    **{role: f".mlp.{role}_proj.linear" for role in ("gate", "up", "down")},
    "ffn_post_norm": ".post_feedforward_layernorm",
    "pool_shift": "vision_tower.std_bias",
    "pool_scale": "vision_tower.std_scale",
    "merger": "embed_vision.embedding_projection",
}
VISION = Vision(["gemma4"], Config, tower, tensors, "gemma4v", ["gemma4"], gguf_values, gguf_tensors)
