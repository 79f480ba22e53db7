"""What format 1 of the manifest left unsaid, or said in another way. Nothing here may change."""

from collections.abc import Mapping
from typing import Any

from ktiree.modeling.config import ModelConfig
from ktiree.modeling.program import EntryPoints
from ktiree.utils.files import content_hash

_FIELDS = (
    *("layers", "hidden", "vocabulary", "max_positions", "tied_embedding", "epsilon", "embedding_multiplier"),
    *("residual_multiplier", "logits_divisor", "query_heads", "kv_heads", "head_dim", "attention_scale"),
    *("input_biases", "output_bias", "head_norms", "row_norms", "rotary_dim", "rope_turns", "rope_gain"),
    *("latent_rank", "query_rank", "value_dim", "intermediate", "dense_layers", "experts", "expert_intermediate"),
    *("experts_per_token", "renormalize_routes", "sigmoid_routes", "route_groups", "chosen_groups", "route_scale"),
    *("shared_intermediate", "gates_shared"),
)


def migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a manifest of format 1, as format 2 has them."""
    fields = dict(fields)
    stored = fields.pop("architecture")
    values: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in stored.items()}
    config = ModelConfig(**values)
    model = config.spec()
    return fields | {
        "model": model.to_json(),
        "entry_points": {name: _entry_points(name, len(model.routed_layers)) for name in fields["modules"]},
        "former_identity": identity(config, fields["entries"]),
    }


def identity(config: ModelConfig, entries: Mapping[str, int]) -> str:
    """The name that prompts saved beside format 1 have for a model, given the checksums of its weights."""
    described = ", ".join(f"{name}={getattr(config, name)!r}" for name in _FIELDS)
    return content_hash(f"[Architecture({described}), {sorted(entries.items())}]")


def _entry_points(module: str, routed_layers: int) -> EntryPoints:
    batch, cache = ["sequences", "positions", "tables"], ["pages", "bits"]
    search = ["anchors", "spans", "streams", "initial", "kept", "reach", "raters", "importance"]
    if not module.endswith("-sparse"):
        search = []
    if "-staged" not in module:
        step = {"step": ["tokens", *batch, "picks", *cache, "logits", *search]}
        if search or module.startswith("generic"):
            return step
        return step | {"decode": ["tokens", *batch, "pages", "logits"]}
    stages = {}
    for stage in range(routed_layers + 1):
        inputs = ["residual", "partial_sums"] if stage else ["tokens"]
        handed_over = ["next_residual", "expert_input", "expert_ids", "expert_weights"]
        outputs = handed_over if stage < routed_layers else ["picks", "logits"]
        stages[f"stage_{stage}"] = [*inputs, *batch, *cache, *outputs, *search]
    return stages
