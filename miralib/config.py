"""Configs are frozen dataclasses that check their values and refuse unknown fields."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic

from miralib.errors import MiraError

T = TypeVar("T")
Count = Annotated[int, pydantic.Field(gt=0, le=10**8)]
Whole = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
Amount = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]

# Sizes, limited well above the paper's largest. `miralib.limits` limits their products.
Few = Annotated[int, pydantic.Field(gt=0, le=16)]  # players, strides, rays
FewOrNone = Annotated[int, pydantic.Field(ge=0, le=16)]
Layers = Annotated[int, pydantic.Field(gt=0, le=256)]  # or heads
Steps = Annotated[int, pydantic.Field(gt=0, le=1024)]  # of a sampler
Length = Annotated[int, pydantic.Field(gt=0, le=4096)]  # latents in a window, a clip or a rollout
Side = Annotated[int, pydantic.Field(gt=0, le=8192)]  # of a picture
Width = Annotated[int, pydantic.Field(gt=0, le=16384)]
BatchSize = Annotated[int, pydantic.Field(gt=0, le=65536)]
Matches = Annotated[int, pydantic.Field(gt=0, le=10**6)]
Seconds = Annotated[float, pydantic.Field(gt=0, le=3600)]  # of a match


@dataclass_transform(frozen_default=True, kw_only_default=True)
def config(cls: type[T]) -> type[T]:
    rules = pydantic.ConfigDict(extra="forbid")
    checked = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)
    return cast(type[T], checked)


def parse(cls: type[T], values: Any, source: object) -> T:
    """Build a config from plain JSON values. An error names `source` and each bad field."""
    try:
        return pydantic.TypeAdapter(cls).validate_python(values)
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise MiraError(f"Bad settings in {source}. {'; '.join(faults)}") from error


def changed(base: T, changes: Mapping[str, Any], source: object = "the changes") -> T:
    """A copy of a config with nested `changes`, such as `{"layers": {"width": 64}}`."""

    def merge(old: Any, new: Any) -> Any:
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            return {**old, **{key: merge(old.get(key), value) for key, value in new.items()}}
        return new

    return parse(type(base), merge(asdict(base), changes), source)  # type: ignore[call-overload]
