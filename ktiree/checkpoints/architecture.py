"""What a forward pass needs to know of a model, whatever its family."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree import arguments
from ktiree.errors import ArgumentError

# Far above any real model, so that an absurd file is refused before any work is done.
MOST_EXPERTS = 2**14
_LIMITS = {"layers": 1024, "experts": MOST_EXPERTS, "vocabulary": 2**22, "max_positions": 2**31 - 1, "head_dim": 4096}
_OTHER_SIZES = 2**18


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotation speeds. Pairs that turn less than `low_turns` times within `original_positions` slow
    down by `factor`, those above `high_turns` keep their speed, and the rest blend. With no such
    range, all slow down. GGUF files list the outcome instead, as `divisors`."""

    theta: float = 10000.0
    factor: float = 1.0
    original_positions: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0
    divisors: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A field with a default may be missing from a config. The zeros are worked out from other fields."""

    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    query_heads: int
    kv_heads: int = 0
    head_dim: int = 0
    max_positions: int = 2048
    experts: int = 0  # None in a dense model.
    experts_per_token: int = 0
    renormalize_routes: bool = False
    tied_embedding: bool = False
    epsilon: float = 1e-6
    attention_scale: float = 0.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    rope: Rope = dataclasses.field(default_factory=Rope)


def checked_architecture(values: dict[str, Any], keys: dict[str, str], rope: Rope) -> Architecture:
    """Checks a config's values and fills in the rest. Messages call each field by its name in `keys`."""
    checked: dict[str, Any] = {}
    for field in dataclasses.fields(Architecture):
        key, value = keys.get(field.name, field.name), values.get(field.name)
        if value is None:
            if field.default is field.default_factory is dataclasses.MISSING:
                raise ArgumentError(f"{key} is missing")
        elif field.type is int:
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            checked[field.name] = arguments.integer(key, whole, 1, _LIMITS.get(field.name, _OTHER_SIZES))
        elif field.type is float:
            checked[field.name] = arguments.real(key, value, 1e-30, 1e30)
        elif value in (True, False):
            checked[field.name] = bool(value)
        else:
            raise ArgumentError(f"{key} must be true or false, not {value!r}")

    checked.setdefault("kv_heads", checked["query_heads"])
    checked.setdefault("head_dim", max(1, checked["hidden"] // checked["query_heads"]))
    checked.setdefault("attention_scale", checked["head_dim"] ** -0.5)
    model = Architecture(**checked, rope=rope)
    if model.query_heads % model.kv_heads:
        raise ArgumentError(f"{keys['query_heads']} must be a multiple of {keys['kv_heads']}")
    if model.head_dim % 2:
        raise ArgumentError(f"heads must have an even size, not {model.head_dim}")
    if model.experts_per_token > model.experts:
        raise ArgumentError(f"{keys['experts_per_token']} must not exceed {keys['experts']}")
    return model
