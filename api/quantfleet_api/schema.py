"""The base classes of every API type.

A `Section` is written by users, so it refuses what the API server refuses. A `Record` is written
by QuantFleet, so it ignores what a later release added.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel, to_snake
from pydantic_core import PydanticCustomError

LOCAL = {"local": True}
"""The validation context of a build with no cluster, where paths may stand for URIs."""

STORED_DEFAULT: dict[str, Any] = {"x-stored-default": True}
"""As `json_schema_extra`, puts a field's default into the CRD. Other defaults stay in code,
because a CRD default that is added or changed later alters every stored resource."""


@dataclass(frozen=True)
class Rule:
    """A constraint between fields, in CEL for the API server and in Python for everyone else."""

    field: str
    """The field to blame, as the manifest spells it."""
    message: str
    cel: str
    holds: Callable[[Any], bool]
    cluster_only: bool = False


def excludes(field: str, others: str, message: str, *, when: bool | None = None) -> Rule:
    """Setting `field` rules out the `others`, which spaces separate. With `when`, only that value does."""
    unless = {None: "", True: f" || !self.{field}", False: f" || self.{field}"}[when]
    any_other = " || ".join(f"has(self.{other})" for other in others.split())
    name, *rivals = map(to_snake, (field, *others.split()))
    return Rule(
        field=field,
        message=message,
        cel=f"!has(self.{field}){unless} || !({any_other})",
        holds=lambda s: not (s.has(name) and when in (None, getattr(s, name)) and s.has(*rivals)),
    )


class _Document(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        defer_build=True,
        frozen=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )


class Section(_Document):
    """A part of a manifest. Build one with `model_validate`, from the manifest's spelling."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        # The API server treats an explicit null as an absent field.
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _check_rules(self, info: ValidationInfo) -> Any:
        local = info.context == LOCAL
        for rule in self.rules:
            if not (rule.cluster_only and local) and not rule.holds(self):
                raise PydanticCustomError("rule", "{message}", {"message": rule.message, "field": rule.field})
        return self

    def has(self, *fields: str) -> bool:
        """Whether the user set any of these fields: CEL's `has`, by Python name."""
        return not self.model_fields_set.isdisjoint(fields)

    def as_written(self) -> dict[str, Any]:
        """The fields that the user set, in the manifest's spelling."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Record(_Document):
    """Something that QuantFleet writes and reads back: a status, a stage's result, a report."""

    model_config = ConfigDict(extra="ignore", populate_by_name=True)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def as_json(self, indent: int | None = None) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True, indent=indent)
