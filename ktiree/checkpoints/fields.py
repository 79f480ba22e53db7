"""The types of a config's values, and their validation by pydantic.

The limits are far above any real model, so that an absurd file is refused before any work is done.
"""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ktiree.errors import ArgumentError
from ktiree.tables.layouts import MAX_EXPERTS

_WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)

Count = Annotated[int, Field(ge=0, le=2**18), _WHOLE]
Size = Annotated[int, Field(ge=1, le=2**18), _WHOLE]
SmallSize = Annotated[int, Field(ge=1, le=64), _WHOLE]
StreamCount = Annotated[int, Field(ge=1, le=16), _WHOLE]
LayerCount = Annotated[int, Field(ge=1, le=1024), _WHOLE]
ExpertCount = Annotated[int, Field(ge=1, le=MAX_EXPERTS), _WHOLE]
HeadDim = Annotated[int, Field(ge=1, le=4096), _WHOLE]
IndexDim = Annotated[int, Field(ge=1, le=512), _WHOLE]
TokenId = Annotated[int, Field(ge=0, le=2**22), _WHOLE]
Length = Annotated[int, Field(ge=0, le=2**31 - 1), _WHOLE]  # In tokens.
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Flag = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
Off = Literal[False, 0] | None  # For a feature that ktiree lacks.


def named(*keys: str, default: Any = ...) -> Any:
    """Declares a field that a config may give under any of these keys, the first of which is its own name."""
    return Field(default, validation_alias=AliasChoices(*keys))


class Section(BaseModel):
    """An object in a config. Keys that it does not declare are ignored, and a null is allowed only by `| None`."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], names: Mapping[str, str] = {}) -> Self:
        """Validates `values`. Errors call a key by its entry in `names`, if it has one."""
        try:
            return cls.model_validate(values)
        except ValidationError as errors:
            error = errors.errors()[0]
        path = [part for part in error["loc"] if isinstance(part, str) and part.isidentifier()]
        key = names.get(path[-1], ".".join(path)).replace("_by_type", "") if path else ""
        if error["type"] == "value_error":
            raise ArgumentError(f"{key} {error['ctx']['error']}".strip())
        if error["type"] == "missing" or error["input"] is None:
            raise ArgumentError(f"{key} is missing" + (": it is null" if error["input"] is None else ""))
        value = reprlib.repr(error["input"])
        if error["type"] == "literal_error":
            raise ArgumentError(f"{key} = {value} is not supported, only {error['ctx']['expected']}")
        raise ArgumentError(f"{key} {error['msg'].replace('Input should', 'must')}, not {value}")

    def replace(self, **values: Any) -> Self:
        return self.model_copy(update=values)
