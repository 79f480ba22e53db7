"""What a file in `models/` declares about a vision tower, and the keys that all towers' configs have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import AliasChoices, AliasPath, ConfigDict, Field

from ktiree.checkpoints.fields import Flag, LayerCount, Positive, Section, Size, SmallSize
from ktiree.images.resizing import BICUBIC, Resample
from ktiree.modeling.layers import MLP
from ktiree.modeling.loader import TensorMap, TensorNames
from ktiree.modeling.spec import ModelSpec
from ktiree.modeling.vision import VisionTower
from ktiree.tables.activations import name_in_config, named_activation
from ktiree.utils.arguments import multiple
from ktiree.weights.stored_tensor import StoredTensor

Pixels = Annotated[int, Field(ge=1, le=2**40)]
CLIP_MEAN, CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
HALVES = [0.5, 0.5, 0.5]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GELU = named_activation("gelu", gated=False)
GGUF_NAMES: TensorNames = {
    "patches": "v.patch_embd",
    "position_table": "v.position_embd",
    "embedding_norm": "v.pre_ln",
    "final_norm": "v.post_ln",
    "attention_norm": ".ln1",
    "query_key_value": ".attn_qkv",
    **{role: f".attn_{role[0]}" for role in ("query", "key", "value")},
    **{f"{role}_norm": f".attn_{role[0]}_norm" for role in ("query", "key")},
    "output": ".attn_out",
    "attention_post_norm": ".attn_post_norm",
    "ffn_norm": ".ln2",
    "ffn_post_norm": ".ffn_post_norm",
    **{role: f".ffn_{role}" for role in ("gate", "up", "down")},
    "projector_norm": "mm.input_norm",
    "merger": "mm.patch_merger",
    "projector_up": "mm.1",
    "projector_down": "mm.2",
}
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "patch_size": "patch_size",
    "image_mean": "image_mean",
    "image_std": "image_std",
}


def found_at(*places: str, default: Any = ...) -> Any:
    """Declares a field that has other names, or that is outside `vision_config`.

    A place such as "processor.size.longest_edge" begins with "processor" for the image processor's config, or with
    "model" for all of `config.json`.
    """
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*place.split(".")) for place in places)))


class VisionConfig(Section):
    """A tower's config adds its own keys, and overrides these where transformers gives it other defaults."""

    model_config = ConfigDict(populate_by_name=True)

    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: LayerCount = found_at("depth", default=27)
    num_attention_heads: Size = found_at("num_heads", default=16)
    patch_size: SmallSize = 16
    hidden_act: str = "gelu_pytorch_tanh"
    rope_theta: Positive = found_at("rope_parameters.rope_theta", default=10000.0)
    image_mean: list[float] = found_at("processor.image_mean", default=HALVES)
    image_std: list[float] = found_at("processor.image_std", default=HALVES)
    resample: Resample = found_at("processor.resample", default=BICUBIC)
    do_normalize: Flag = found_at("processor.do_normalize", default=True)
    do_resize: Literal[True] = found_at("processor.do_resize", default=True)
    do_rescale: Literal[True] = found_at("processor.do_rescale", default=True)
    rescale_factor: Annotated[float, Field(gt=0.00392, lt=0.00393)] = found_at(
        "processor.rescale_factor", default=1 / 255
    )

    @property
    def heads(self) -> dict[str, Any]:
        multiple("the tower's hidden_size", self.hidden_size, self.num_attention_heads)
        return {"num_heads": self.num_attention_heads, "head_dim": self.head_size}

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def frequencies(self, count: int = 0) -> list[float]:
        """Returns those of RoPE along one axis, which by default has a quarter of a head's channels as pairs."""
        count = count or self.head_size // 4
        return [self.rope_theta ** (-index / count) for index in range(count)]

    def mlp(self, *, gated: bool, bias: bool, size: int = 0, limit: float | None = None) -> MLP:
        activation = named_activation(name_in_config("the tower's hidden_act", self.hidden_act), limit, gated=gated)
        return MLP(intermediate_size=size or self.intermediate_size, activation=activation, bias=bias)

    def tower(self, **fields: Any) -> VisionTower:
        """Builds the tower, given the fields of `VisionTower` that are particular to it."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ([0.0] * 3, [1.0] * 3)
        usual: dict[str, Any] = {"image_mean": tuple(mean), "image_std": tuple(std), "patch_size": self.patch_size}
        return VisionTower(hidden_size=self.hidden_size, num_layers=self.num_hidden_layers, **usual | fields)


class Mmproj(NamedTuple):
    """The header of llama.cpp's file for a tower, and the keys of the text model's file without its architecture."""

    keys: Mapping[str, Any]
    stored: dict[str, StoredTensor]
    text_keys: Mapping[str, Any]

    def values(self, **keys: str) -> dict[str, Any]:
        """Returns each named field with the value of its key in `clip.vision`, if the file has that."""
        return {field: self.keys[name] for field, key in keys.items() if (name := f"clip.vision.{key}") in self.keys}

    def rows(self, stem: str) -> int:
        """Returns the length of a tensor's first axis, or 0 if there is no such tensor."""
        tensor = self.stored.get(f"{stem}.weight") or self.stored.get(stem)
        return tensor.value_shape[0] if tensor else 0


class TowerDescription(NamedTuple):
    tower: VisionTower
    tensors: TensorMap


_Config = TypeVar("_Config", bound=VisionConfig)


@dataclass(frozen=True)
class Vision(Generic[_Config]):
    """A file in `models/` may have one, called `VISION`.

    Attributes:
        model_types: The values of `model_type` at the top of `config.json`.
        tower: Describes it for a text model.
        projector_type: What llama.cpp calls it.
        architectures: The GGUF architectures of the text models that have it.
        gguf_values: Gives the config's fields that an mmproj file has besides the usual ones.
        gguf_tensors: Where that file differs from `GGUF_NAMES`.
        needs_processor: If false, the checkpoint may lack a config for the image processor, as the defaults are right.
    """

    model_types: list[str]
    config: type[_Config]
    tower: Callable[[_Config, ModelSpec], VisionTower]
    tensors: Callable[[_Config], TensorMap]
    projector_type: str
    architectures: list[str]
    gguf_values: Callable[[Mmproj], dict[str, Any]]
    gguf_tensors: Callable[[_Config], TensorMap]
    needs_processor: bool = True

    def describe(self, values: Mapping[str, Any], processor: Mapping[str, Any], model: ModelSpec) -> TowerDescription:
        config = self.config.parse({**values["vision_config"], "model": values, "processor": processor})
        return TowerDescription(self.tower(config, model), self.tensors(config))

    def describe_gguf(self, file: Mmproj, model: ModelSpec) -> TowerDescription:
        usual = {field: file.keys.get(f"clip.vision.{key}") for field, key in _GGUF_KEYS.items()}
        names = {field: f"clip.vision.{key}" for field, key in _GGUF_KEYS.items()}
        config = self.config.parse(usual | self.gguf_values(file), names)
        own = self.gguf_tensors(config)
        tensors = TensorMap({**GGUF_NAMES, **own.names}, "v.blk.", channel_order=own.channel_order)
        return TowerDescription(self.tower(config, model), tensors)


def in_blocks(blocks: int, pairs: int, head_dim: int) -> tuple[int, ...]:
    """Orders the channels of a head in which each axis has a block of its own, whose halves pair up."""
    halves = [
        [2 * pairs * block + side * pairs + i for block in range(blocks) for i in range(pairs)] for side in (0, 1)
    ]
    rest = range(2 * pairs * blocks, head_dim)
    return *halves[0], *rest[: len(rest) // 2], *halves[1], *rest[len(rest) // 2 :]


def neighbours(head_dim: int) -> tuple[int, ...]:
    """Orders the channels of a head in which each pairs up with the next."""
    return *range(0, head_dim, 2), *range(1, head_dim, 2)
