"""The classes that a file may name, and how their instances come apart and go together."""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import Any

from jaxhmm.storage.archive import DamagedError

PARTS = (
    "arithmetic",
    "data",
    "distributions",
    "ecology",
    "fitting",
    "host",
    "models",
    "operators",
    "parameters",
)
"""Of jaxhmm. A file may name the public dataclasses, named tuples and enumerations in them.

A file can fill their fields with anything, so none may take text in a field for code or a path.
"""


def is_record(cls: type) -> bool:
    """Whether an instance is nothing but its fields. Equinox modules are dataclasses."""
    return dataclasses.is_dataclass(cls) or _is_named_tuple(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def name_of(cls: type) -> str:
    """Such as `models.HMM`. Without the file's name, so that a class may move within its folder."""
    return f"{cls.__module__.split('.')[1]}.{cls.__qualname__}"


@functools.cache
def known_classes() -> dict[str, type]:
    classes: dict[str, type] = {}
    for found in pkgutil.walk_packages([str(Path(__file__).parents[1])], "jaxhmm."):
        if found.name.split(".")[1] not in PARTS:
            continue
        for _, cls in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if _is_public_in(found.name, cls) and (is_record(cls) or issubclass(cls, enum.Enum)):
                first = classes.setdefault(name_of(cls), cls)
                assert first is cls, f"{cls} and {first} would share a name in files."
    return classes


def _is_public_in(module: str, cls: type) -> bool:
    return cls.__module__ == module and not cls.__name__.startswith("_")


def is_own(cls: type) -> bool:
    return cls.__module__.startswith("jaxhmm.") and known_classes().get(name_of(cls)) is cls


def field_names(cls: Any) -> tuple[str, ...]:
    if _is_named_tuple(cls):
        return cls._fields
    return tuple(field.name for field in dataclasses.fields(cls))


def _defaults(cls: Any) -> dict[str, Any]:
    if _is_named_tuple(cls):
        return cls._field_defaults
    defaults = {}
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def assemble(cls: Any, fields: dict[str, Any]) -> Any:
    """An instance, without its constructor. A field that a file is too old for has its default."""
    names, fields = field_names(cls), _defaults(cls) | fields
    if unknown := sorted(fields.keys() - set(names)):
        raise NewerError(f"{cls.__name__} with the field {unknown[0]!r:.60}")
    if lacking := [name for name in names if name not in fields]:
        raise DamagedError(f"its {cls.__name__} lacks {lacking[0]}.")
    if _is_named_tuple(cls):
        return cls(**fields)
    instance = object.__new__(cls)
    for name in names:
        object.__setattr__(instance, name, fields[name])
    return instance


class NewerError(Exception):
    """A file names something that this release does not have."""
