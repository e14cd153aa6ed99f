"""From objects to JSON and buffers of bytes. docs/saving.md describes the result."""

import datetime
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.models import AbstractModel
from jaxhmm.operators.pattern import Pattern
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.effects import Network
from jaxhmm.storage.classes import field_names, is_own, is_record, name_of
from jaxhmm.storage.formulas import holds_formulas, may_be_formula

NETWORK_CODE = ("others", "structure")


class Place(NamedTuple):
    """Where something is, told so that it is the same in a model before and after its fit."""

    path: tuple[Any, ...] = ()
    is_in_model: bool = False
    is_in_formulas: bool = False

    def __str__(self) -> str:
        return ".".join(map(str, self.path))

    def then(self, step: Any) -> "Place":
        return Place((*self.path, step), self.is_in_model, self.is_in_formulas)

    def of_field(self, cls: type, name: str) -> "Place":
        is_in_formulas = holds_formulas(cls, name, self.is_in_formulas)
        return self.then(name)._replace(is_in_formulas=is_in_formulas)

    def of_record(self, record: Any) -> "Place":
        if isinstance(record, Parameter):
            return self._replace(path=(record.name,))
        if isinstance(record, AbstractModel) and not self.is_in_model:
            return self._replace(path=("model",), is_in_model=True)
        return self


def code_name(code: Any) -> str:
    """What can be compared of the user's code, which the file does not hold."""
    if isinstance(code, Network):
        functions = [code_name(leaf) for leaf in code.others if callable(leaf)]
        return f"{type(code.module).__name__}({', '.join(functions)})"
    return getattr(code, "__name__", type(code).__name__)


class Encoder:
    """Beside the JSON that it returns, it collects all that the JSON refers to."""

    def __init__(self):
        self.buffers: list[np.ndarray] = []
        self.formulas: set[str] = set()
        self.code: dict[str, Any] = {}
        """The user's own functions and objects, by their place."""
        self._numbers: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any, place: Place) -> Any:
        if isinstance(value, enum.Enum) and is_own(type(value)):
            return {"class": name_of(type(value)), "member": value.name}
        if isinstance(value, str):
            if may_be_formula(value, place.is_in_formulas):
                self.formulas.add(value)
            return str(value)
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), place)}
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, np.ndarray | jax.Array):
            return self._array(value, place)
        if isinstance(value, bytes):
            return {"bytes": self._buffer(value, np.frombuffer(value, np.uint8))}
        if isinstance(value, Pattern):
            return {"pattern": self._array(value.host, place)}
        if isinstance(value, datetime.timedelta):
            return {"seconds": value.total_seconds()}
        if _is_built_on_own(type(value)):
            return self._record(value, place.of_record(value))
        if isinstance(value, tuple | list | frozenset | Mapping):
            return self._container(value, place)
        if callable(value) or hasattr(value, "log_prob"):
            return self._code(value, place)
        raise TypeError(f"The {type(value).__name__} at {place} cannot be saved.")

    def _buffer(self, owner: Any, content: np.ndarray) -> int:
        if id(owner) not in self._numbers:
            self._numbers[id(owner)] = len(self.buffers), owner  # which keeps its id from reuse
            self.buffers.append(content)
        return self._numbers[id(owner)][0]

    def _array(self, given: Any, place: Place) -> dict[str, Any]:
        array = np.asarray(given)
        if array.dtype.kind in "OUT":
            return {"labels": self._items(array.ravel().tolist(), place), "shape": array.shape}
        little_endian = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        number = self._buffer(given, little_endian.reshape(-1).view(np.uint8))
        return {"array": number, "dtype": array.dtype.name, "shape": array.shape}

    def _items(self, items: Any, place: Place) -> list[Any]:
        # A pair with a name goes by it, so that its place does not depend on which others exist.
        return [
            self.encode(item, place.then(item[0] if _is_named_pair(item) else k))
            for k, item in enumerate(items)
        ]

    def _container(self, items: Any, place: Place) -> Any:
        if isinstance(items, Mapping):
            return {"dict": self._items(items.items(), place)}
        if isinstance(items, frozenset):
            return {"frozenset": self._items(sorted(items, key=repr), place)}
        if _is_named_pair(items):
            return [self.encode(item, place) for item in items]
        encoded = self._items(items, place)
        return {"list": encoded} if isinstance(items, list) else encoded

    def _record(self, record: Any, place: Place) -> dict[str, Any]:
        cls, is_network = type(record), isinstance(record, Network)
        fields = {
            name: self.encode(getattr(record, name), place.of_field(cls, name))
            for name in field_names(cls)
            if not (is_network and name in NETWORK_CODE)
        }
        if is_network or not is_own(cls):
            return self._code(record, place) | {"fields": fields}
        return {"class": name_of(cls), "fields": fields}

    def _code(self, code: Any, place: Place) -> dict[str, Any]:
        if self.code.setdefault(str(place), code) is not code and not is_record(type(code)):
            raise TypeError(f"The model cannot be saved: two of its functions are at {place}.")
        return {"code": str(place), "name": code_name(code)}


def _is_built_on_own(cls: type) -> bool:
    """One of jaxhmm's records, or the user's subclass of one, such as a family."""
    return any(map(is_own, cls.__mro__))


def _is_named_pair(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str)
