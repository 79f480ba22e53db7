"""Migrates the manifests of bundle formats 1 and 2 to today's. The weights stay as they are."""

import dataclasses
import math
from typing import Any

from ktiree.modeling import layers
from ktiree.modeling.spec import Block, Layer, ModelSpec
from ktiree.tables.activations import Activation

Json = dict[str, Any]

# Each class of format 2, with today's class and the fields that have been renamed.
_CLASSES: dict[str, tuple[Any, str]] = {
    "Activation": (Activation, ""),
    "RmsNorm": (layers.RMSNorm, "epsilon=eps"),
    "Rope": (layers.Rope, "gain=attention_factor"),
    "Indexer": (layers.Indexer, "heads=num_heads key_norm=norm pool=pool_size"),
    "GroupedAttention": (
        layers.Attention,
        "query_heads=num_heads kv_heads=num_kv_heads qkv_biases=qkv_bias head_norm=qk_norm row_norm=full_qk_norm "
        "window=sliding_window gates_output=output_gate",
    ),
    "LatentAttention": (
        layers.LatentAttention,
        "query_heads=num_heads plain_dim=qk_nope_head_dim value_dim=v_head_dim latent_rank=kv_lora_rank "
        "query_rank=q_lora_rank latent_norm=norm",
    ),
    "QueryGrowth": (dict, "rate=temperature_scale period=temperature_length"),
    "CompressedAttention": (
        layers.CompressedAttention,
        "query_heads=num_heads query_rank=q_lora_rank output_groups=o_groups output_rank=o_lora_rank "
        "window=sliding_window pool=compress_ratio",
    ),
    "GatedDeltaNet": (
        layers.GatedDeltaNet,
        "key_heads=num_key_heads key_dim=key_head_dim value_heads=num_value_heads value_dim=value_head_dim "
        "taps=conv_kernel_size cycles_key_heads=tiled_value_heads has_sigmoid_gate=sigmoid_gate "
        "decay_bound=gate_lower_bound",
    ),
    "Mlp": (layers.MLP, "intermediate=intermediate_size biases=bias"),
    "MixtureOfExperts": (layers.MoE, "gates_shared_expert=shared_expert_gate"),
    "SoftmaxRouter": (layers.SoftmaxRouter, "scales_experts=per_expert_scale"),
    "SigmoidRouter": (layers.SigmoidRouter, "groups=n_group chosen_groups=topk_group"),
    "HyperConnections": (layers.HyperConnections, "count=num_streams rounds=sinkhorn_iters least=sinkhorn_eps"),
    "GatedStreams": (layers.GatedHyperConnections, "count=num_streams"),
    "NgramEmbedding": (
        layers.NgramEmbedding,
        "longest=ngram_size heads=num_heads taps=conv_kernel_size end_token=eos_token_id",
    ),
    "ModelSpec": (
        ModelSpec,
        "hidden=hidden_size vocabulary=vocab_size tied_embedding=tie_word_embeddings logits_cap=logits_softcap "
        "streams=connection",
    ),
}


def migrated(manifest: Json) -> Json:
    """Returns a manifest's fields as today's format has them. Its modules are too old to run, and will be rebuilt."""
    fields = {key: value for key, value in manifest.items() if key not in ("architecture", "former_identity")}
    model = manifest["model"] if manifest["format_version"] == 2 else _in_format_2(manifest["architecture"])
    return fields | {"model": _model(model).to_json(), "entry_points": {}, "checkpoint_hash": None}


def _model(model: Json) -> ModelSpec:
    fields = dict(model)
    kinds = fields.pop("layer_kinds")
    has_softmax_router = any(kind["ffn"].get("router", {}).get("kind") == "SoftmaxRouter" for kind in kinds)
    converted = [_layer(kind, has_softmax_router) for kind in kinds]
    fields |= {"layers": tuple(converted[index] for index in fields["layers"])}
    spec: ModelSpec = _converted(fields | {"residual_multiplier": kinds[0].get("residual_multiplier", 1.0)})
    return spec


def _layer(layer: Json, has_softmax_router: bool) -> Layer:
    mixer, ffn, post_norm = (_converted(layer.get(name)) for name in ("mixer", "ffn", "post_norm"))
    # These formats put YaRN's factor into Mistral Small 4's attention scale. No other family in them has latent
    # attention together with softmax routing or a query temperature.
    if isinstance(mixer, layers.LatentAttention) and (has_softmax_router or mixer.temperature_scale):
        mixer = dataclasses.replace(mixer, scale=(mixer.qk_nope_head_dim + mixer.rope.rotary_dim) ** -0.5)
    blocks = [Block(_converted(layer["ngrams"]))] if "ngrams" in layer else []
    blocks.append(Block(mixer, _converted(layer["mixer_norm"]), post_norm))
    if post_norm and isinstance(ffn, layers.MoE):
        blocks.append(Block(layers.ParallelMoE(**vars(ffn), norm=post_norm), _converted(layer["ffn_norm"])))
    else:
        blocks.append(Block(ffn, _converted(layer["ffn_norm"]), post_norm))
    return Layer(tuple(blocks), scales_output=bool(post_norm))


def _converted(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields = dict(value)
    kind, pairs = _CLASSES[fields.pop("kind")]
    if "router" in fields:
        fields["router"] = fields["router"] | {"num_experts": fields.pop("experts")}
    names = dict(pair.split("=") for pair in pairs.split())
    fields = {names.get(name, name): _converted(each) for name, each in fields.items()}
    fields |= fields.pop("query_growth", {})
    if "turns" in fields:
        fields["inv_freq"] = tuple(math.tau * each for each in fields.pop("turns"))
    if kind is layers.CompressedAttention:
        del fields["scale"]
    if fields.pop("decays_by_row", False):
        kind = layers.KimiDeltaAttention
    if fields.pop("score", None) and not fields.get("is_listed"):
        fields["scoring_func"] = "sqrtsoftplus"
    return (layers.HashRouter if fields.pop("is_listed", False) else kind)(**fields)


def _in_format_2(config: Json) -> Json:
    """Converts format 1's flat list of settings to format 2's description of each layer."""

    def part(kind: str, *same: str, **fields: Any) -> Json:
        return {"kind": kind} | {name: config[name] for name in same} | fields

    def mlp(size: str) -> Json | None:
        return part("Mlp", intermediate=config[size]) if config[size] else None

    norm, rope = part("RmsNorm", "epsilon"), part("Rope", turns=config["rope_turns"], gain=config["rope_gain"])
    if config["latent_rank"]:
        mixer = part("LatentAttention", "value_dim", "latent_rank", "query_rank", latent_norm=norm | {"epsilon": 1e-6})
        mixer["plain_dim"] = config["head_dim"] - config["rotary_dim"]
    else:
        mixer = part("GroupedAttention", "kv_heads", "head_dim", "output_bias", qkv_biases=config["input_biases"])
        mixer |= {name: norm for name in ("head_norm", "row_norm") if config[f"{name}s"]}
    mixer |= {"query_heads": config["query_heads"], "scale": config["attention_scale"], "rope": rope}
    router = part("SoftmaxRouter", top_k=config["experts_per_token"], renormalize=config["renormalize_routes"])
    if config["sigmoid_routes"]:
        router |= part("SigmoidRouter", "chosen_groups", groups=config["route_groups"], scale=config["route_scale"])
    moe = part("MixtureOfExperts", "experts", router=router, expert=mlp("expert_intermediate"))
    moe |= {"shared_expert": mlp("shared_intermediate"), "gates_shared_expert": config["gates_shared"]}
    is_dense = [layer in config["dense_layers"] for layer in range(config["layers"])]
    kinds = [
        part("LayerSpec", "residual_multiplier", mixer_norm=norm, mixer=mixer, ffn_norm=norm, ffn=ffn)
        for ffn in (mlp("intermediate") if dense else moe for dense in is_dense)
    ]
    settings = "hidden", "vocabulary", "max_positions", "tied_embedding", "embedding_multiplier", "logits_divisor"
    return part("ModelSpec", *settings, final_norm=norm, layer_kinds=kinds, layers=range(len(kinds)))
