"""SmolVLM's vision tower: SigLIP, on square tiles of the image. Its text model is a Llama."""

from typing import Any

from ktiree.checkpoints.fields import Flag, HeadDim, LayerCount, Positive, Size, SmallSize
from ktiree.checkpoints.vision import (
    Mmproj,
    Vision,
    VisionConfig,
    found_at,
)
from ktiree.images.resizing import LANCZOS, Resample
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import (
    CutIntoTiles,
    InterpolatedTable,
    Linear,
    Merge,
    Norm,
    Normalize,
    TileMarkers,
    VisionLayer,
    VisionTower,
)
from ktiree.utils.arguments import multiple, require


class Config(VisionConfig):
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    patch_size: SmallSize = 32
    image_size: HeadDim = 224
    layer_norm_eps: Positive = 1e-6
    scale_factor: SmallSize = found_at("model.scale_factor", default=2)
    resample: Resample = found_at("processor.resample", default=LANCZOS)
    longest_edge: Size = found_at("processor.size.longest_edge", default=1456)
    tile_size: Size | None = found_at("processor.max_image_size.longest_edge", default=None)
    do_image_splitting: Flag = found_at("processor.do_image_splitting", default=True)


def tower(c: Config, model: ModelSpec) -> VisionTower:
    multiple("the tower's image_size", c.image_size, c.patch_size * c.scale_factor)
    require(c.tile_size in (None, c.image_size), "the processor's max_image_size must be the tower's image_size")
    norm, around = Norm(eps=c.layer_norm_eps, is_layer_norm=True), "<fake_token_around_image>"
    return c.tower(
        resize=CutIntoTiles(
            longest_edge=c.longest_edge, tile_size=c.image_size, splits=c.do_image_splitting, resample=c.resample
        ),
        merge_size=c.scale_factor,
        position_table=InterpolatedTable(side=c.image_size // c.patch_size),
        layer=VisionLayer(**c.heads, norm=norm, mlp=c.mlp(gated=False, bias=True), attention_bias=True),
        projector=(
            Normalize("final_norm", norm),
            Merge(c.scale_factor**2),
            Linear("merger", model.hidden_size, bias=False),
        ),
        markers=TileMarkers(placeholder="<image>", begin=around, end=around),
    )


def gguf_values(file: Mmproj) -> dict[str, Any]:
    sizes = file.values(
        image_size="image_size", longest_edge="preproc_image_size", scale_factor="projector.scale_factor"
    )
    # Older files swap the names of up and down, and so give the width of the wrong one.
    values = {"intermediate_size": max(file.rows("v.blk.0.ffn_up"), file.rows("v.blk.0.ffn_down"))}
    for layer in range(len(file.stored)):
        up, down = (f"v.blk.{layer}.ffn_{role}" for role in ("up", "down"))
        for part in (".weight", ".bias") if 0 < file.rows(up) < file.rows(down) else ():
            if {up + part, down + part} <= file.stored.keys():
                file.stored[up + part], file.stored[down + part] = file.stored[down + part], file.stored[up + part]
    return sizes | values | file.values(layer_norm_eps="attention.layer_norm_epsilon")


LAYER_NAMES = {
    "attention_norm": ".layer_norm1",
    **{role: f".self_attn.{role[0]}_proj" for role in ("query", "key", "value")},
    "output": ".self_attn.out_proj",
    "ffn_norm": ".layer_norm2",
    "up": ".mlp.fc1",
    "down": ".mlp.fc2",
}
NAMES = LAYER_NAMES | {
    "patches": "vision_model.embeddings.patch_embedding",
    "position_table": "vision_model.embeddings.position_embedding",
    "final_norm": "vision_model.post_layernorm",
    "merger": "connector.modality_projection.proj",
}
TENSORS, GGUF_TENSORS = TensorMap(NAMES, "vision_model.encoder.layers."), TensorMap({"merger": "mm.model.fc"})
VISION = Vision(
    ["idefics3", "smolvlm"],
    Config,
    tower,
    lambda _: TENSORS,
    "idefics3",
    ["llama"],
    gguf_values,
    lambda _: GGUF_TENSORS,
)
