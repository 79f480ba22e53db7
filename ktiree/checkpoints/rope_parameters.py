"""A config's settings for RoPE, and the frequencies that follow from them."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field, model_validator

from ktiree.checkpoints.fields import Flag, HeadDim, NonNegative, Positive, Section
from ktiree.modeling.rope import Rope, inverse_frequencies
from ktiree.utils.arguments import require

Theta = Annotated[float, Field(ge=1.001, le=1e30)]
RopeType = Literal["default", "linear", "llama3", "yarn", "proportional"]


class RopeParameters(Section):
    rope_type: RopeType = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Theta | None = None
    partial_rotary_factor: Positive | None = None
    factor: Positive | None = None
    max_position_embeddings: Positive = 0  # `DecoderConfig` fills it in.
    original_max_position_embeddings: Positive = 0
    low_freq_factor: Positive = 0
    high_freq_factor: Positive = 0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: Flag | None = True
    llama_4_scaling_beta: NonNegative = 0
    apply_yarn_scaling: Flag = False
    # These two come from GGUF files, which list the outcome of Llama 3's scaling.
    rotary_dim: HeadDim | None = None
    freq_factors: list[float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_flat(cls, given: Any) -> Any:
        is_flat = isinstance(given, dict) and not any(isinstance(each, dict) for each in given.values())
        require(is_flat, "must be an object with one RoPE's settings")
        return given

    @property
    def extended_context(self) -> int:
        """Returns the number of positions to which YaRN stretches the context, or 0 for any other RoPE."""
        return min(int(self._factor * self._original), 2**31 - 1) if self.rope_type == "yarn" else 0

    @property
    def softmax_factor(self) -> float:
        """Returns what DeepSeek's scaling multiplies the attention scores by."""
        return 1.0 if self.rope_type == "default" else self._yarn_mscale(self.mscale_all_dim or 0) ** 2

    def build(self, rotary_dim: int) -> Rope:
        require(self.rope_theta, "rope_theta is missing")
        theta, attention_factor = self.rope_theta or 0, 1.0
        inv_freq = inverse_frequencies(rotary_dim, theta)
        interpolated = np.ones_like(inv_freq)  # The share of each frequency that the factor divides.
        if self.rope_type == "proportional":  # Channels pair across the whole head, but only the first pairs rotate.
            inv_freq[int((self.partial_rotary_factor or 1) * rotary_dim // 2) :] = 0
        elif self.rope_type == "llama3":
            require(self.original_max_position_embeddings, "original_max_position_embeddings is missing")
            bounds = [self.low_freq_factor, self.high_freq_factor]
            require(0 < bounds[0] < bounds[1], "low_freq_factor must be given, and be below high_freq_factor")
            interpolated = np.interp(inv_freq / math.tau * self._original, bounds, [1, 0])
        elif self.rope_type == "yarn":
            # The pairs that make so many rotations within the original context bound the ramp.
            rotations = self.beta_fast or 32, self.beta_slow or 1
            low, high = (rotary_dim / 2 * math.log(self._original / (math.tau * each), theta) for each in rotations)
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, rotary_dim - 1)
            interpolated = np.clip((np.arange(len(inv_freq)) - low) / (high - low or 0.001), 0, 1)
            attention_factor = self._yarn_mscale(1)
            if self.mscale and self.mscale_all_dim:
                attention_factor = self._yarn_mscale(self.mscale) / self._yarn_mscale(self.mscale_all_dim)
            attention_factor = self.attention_factor or attention_factor
        inv_freq *= 1 - interpolated + interpolated / self._factor
        if factors := self.freq_factors:
            fits = len(factors) == len(inv_freq) and min(factors) > 0
            require(fits, f"the tensor rope_freqs.weight must hold {len(inv_freq)} positive numbers")
            inv_freq /= factors
        return Rope(inv_freq=tuple(inv_freq.tolist()), attention_factor=attention_factor)

    @property
    def _original(self) -> float:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _factor(self) -> float:
        require(self.factor or self.rope_type not in ("linear", "llama3"), "factor is missing")
        if self.rope_type == "yarn":
            return self.factor or self.max_position_embeddings / self._original
        return 1 if self.rope_type == "default" else self.factor or 1

    def _yarn_mscale(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self._factor, 1))
