"""Validation for configuration dataclasses: the allowed values of fields, and overrides from a user's file."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from marshmallow import Schema, ValidationError, fields, validate

from pgdl_gan.portable.errors import PgdlError

Config = TypeVar("Config")


def bounded_field(default: Any, low: float, high: float = 1e18) -> Any:
    """Return a dataclass field whose value, or each of whose items, must be from `low` to `high`."""
    validator = validate.Range(low, high, error="must be from {min:g} to {max:g}, not {input}")
    return dataclasses.field(default=default, metadata={"validate": validator})


def choice_field(*choices: str) -> Any:
    """Return a dataclass field whose value must be in `choices`. The first is the default."""
    validator = validate.OneOf(choices, error="must be one of {choices}, not {input!r}")
    return dataclasses.field(default=choices[0], metadata={"validate": validator})


class _IntegerField(fields.Float):
    """Accepts 16, 16.0 or 1e5, but not 1.5, which marshmallow's own field would truncate."""

    def _deserialize(self, value: Any, *args: Any, **kwargs: Any) -> int:
        number = super()._deserialize(value, *args, **kwargs)
        if not number.is_integer():
            raise self.make_error("invalid", input=value)
        return int(number)


_FIELDS_BY_TYPE: dict[type, tuple[Any, str]] = {
    int: (_IntegerField, "a whole number"),
    float: (fields.Float, "a number"),
    bool: (fields.Boolean, "true or false"),
    str: (fields.String, "a string"),
}


def _create_field(value_type: Any, field_options: Any) -> Any:
    member_types = typing.get_args(value_type) or (value_type,)
    if typing.get_origin(value_type) is tuple:
        return fields.List(_create_field(int, field_options), validate=validate.Length(1, 16))
    if dataclasses.is_dataclass(member_types[0]):
        return fields.Nested(_create_schema(member_types[0]), allow_none=type(None) in member_types)
    field, description = _FIELDS_BY_TYPE[value_type]
    return field(
        error_messages=dict.fromkeys(("invalid", "null", "special"), f"must be {description}"), **field_options
    )


def _create_schema(value_type: Any) -> Schema:
    field_types = typing.get_type_hints(value_type)
    schema = Schema.from_dict(
        {field.name: _create_field(field_types[field.name], field.metadata) for field in dataclasses.fields(value_type)}
    )()
    schema.error_messages |= {
        "unknown": f"is unknown. The choices are: {', '.join(field_types)}",
        "type": "must be an object",
    }
    return schema


def _format_errors(messages: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(messages, dict):
        for key, nested_messages in messages.items():
            yield from _format_errors(nested_messages, path if key == "_schema" else (*path, str(key)))
    else:
        yield f"{'.'.join(path)} {messages[0].rstrip('.')}."


def _merge_values(config: Any, values: dict[str, Any]) -> Any:
    field_types, changes = typing.get_type_hints(type(config)), {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = _merge_values(getattr(config, key) or typing.get_args(field_types[key])[0](), value)
        changes[key] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(config, **changes)


def apply_overrides(config: Config, changes: Any, error_prefix: str) -> Config:
    """Return a copy of `config` with the nested dict `changes` validated and applied."""
    try:
        return _merge_values(config, _create_schema(type(config)).load(changes))
    except ValidationError as error:
        raise PgdlError(error_prefix + next(_format_errors(error.messages))) from error
