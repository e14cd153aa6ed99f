"""From a file's JSON and buffers back to objects. Nothing in the file is trusted."""

import datetime
import enum
import functools
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm.operators.pattern import Pattern
from jaxhmm.parameters.effects import Network
from jaxhmm.storage.archive import Buffer, DamagedError
from jaxhmm.storage.classes import NewerError, assemble, is_record, known_classes
from jaxhmm.storage.encoding import NETWORK_CODE, Encoder, code_name
from jaxhmm.storage.formulas import holds_formulas, may_be_formula, unsafe_part


class RefusedError(ValueError):
    """The file is sound, but what the caller handed in does not go with it."""


class Decoder:
    def __init__(self, buffer: Buffer, handed_in: Encoder):
        """`handed_in` has seen the caller's own code and formulas."""
        self._buffer, self._handed_in = functools.cache(buffer), handed_in
        self._array = functools.cache(self._read_array)  # so that repeating one takes no memory
        self._pattern = functools.cache(lambda *key: Pattern(self._array(*key)))

    def decode(self, content: Any) -> Any:
        try:
            return self._value(content, False)
        except RefusedError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise DamagedError(f"{error!s:.200}") from error

    def _value(self, node: Any, is_in_formulas: bool) -> Any:
        match node:
            case str():
                return self._text(node, is_in_formulas)
            case None | int() | float():
                return node
            case list():
                return tuple(self._value(item, is_in_formulas) for item in node)
            case {"list": list(items)}:
                return list(self._value(items, is_in_formulas))
            case {"dict": list(pairs)}:
                return dict(self._value(pairs, is_in_formulas))
            case {"frozenset": list(items)}:
                return frozenset(self._value(items, is_in_formulas))
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"seconds": float(seconds)}:
                return datetime.timedelta(seconds=seconds)
            case {"bytes": int(number)}:
                return self._buffer(number)
            case {"array": int(number), "dtype": str(dtype), "shape": list(shape)}:
                return self._array(number, dtype, *shape)
            case {"pattern": {"array": int(number), "dtype": str(dtype), "shape": list(shape)}}:
                return self._pattern(number, dtype, *shape)
            case {"labels": list(items), "shape": list(shape)}:
                return np.fromiter(self._value(items, is_in_formulas), object).reshape(shape)
            case {"scalar": {"array": int(number), "dtype": str(dtype)}}:
                return self._array(number, dtype)[()]
            case {"class": str(name), "member": str(member)} if issubclass(_named(name), enum.Enum):
                return _named(name)[member]
            case {"class": str(name), "fields": dict(fields)}:
                return assemble(_named(name), self._fields(_named(name), fields, is_in_formulas))
            case {"code": str(place), "name": str(name), "fields": dict(fields)}:
                return self._users_record(place, name, self._fields(object, fields, is_in_formulas))
            case {"code": str(place), "name": str(name)}:
                return self._code(place, name)
        raise DamagedError(f"{node!s:.80} means nothing.")

    def _fields(self, cls: type, fields: dict[str, Any], is_in_formulas: bool) -> dict[str, Any]:
        return {
            name: self._value(node, holds_formulas(cls, name, is_in_formulas))
            for name, node in fields.items()
        }

    def _read_array(self, number: int, name: str, *shape: int) -> np.ndarray:
        dtype = jnp.dtype(name)
        if dtype.kind not in "bmM" and not jnp.issubdtype(dtype, jnp.number):
            raise DamagedError(f"an array has the type {name:.40}.")
        stored = np.frombuffer(self._buffer(number), dtype.newbyteorder("<"))
        return stored.astype(dtype, copy=False).reshape(shape)

    def _text(self, text: str, is_in_formulas: bool) -> str:
        is_suspect = may_be_formula(text, is_in_formulas) and text not in self._handed_in.formulas
        if is_suspect and (part := unsafe_part(text)):
            raise RefusedError(
                f"The file has the formula {text!r:.200}, in which {part:.80} is neither a column "
                "nor an allowed transform. A formula runs as code. If you trust this one, build a "
                "model that has it, and pass that as like=."
            )
        return text

    def _code(self, place: str, name: str) -> Any:
        if place not in self._handed_in.code:
            remedy = "Pass it as penalty=."
            if place != "_penalty":
                remedy = "Build the model as it was built for the fit, and pass it as like=."
            raise RefusedError(
                f"A file holds no code, and this fit needs {name!r:.80} at {place:.200}. {remedy}"
            )
        code = self._handed_in.code[place]
        if code_name(code) != name:
            warnings.warn(
                f"The fit had {name!r:.80} at {place}, but is loaded with {code_name(code)!r}.",
                RuntimeWarning,
                stacklevel=2,
            )
        return code

    def _users_record(self, place: str, name: str, fields: dict[str, Any]) -> Any:
        """Of the class that the caller handed in, with the values in the file."""
        given = self._code(place, name)
        if not is_record(type(given)):
            raise RefusedError(f"The fit had a {name:.80} at {place}, not {given!r:.80}.")
        if isinstance(given, Network):
            saved, own = ([np.shape(x) for x in xs] for xs in (fields["arrays"], given.arrays))
            if saved != own:
                raise RefusedError(
                    f"The network at {place} had weights of the shapes {list(filter(None, saved))}"
                    f", but the one in like= has {list(filter(None, own))}."
                )
            fields |= {name: getattr(given, name) for name in NETWORK_CODE}
        return assemble(type(given), fields)


def _named(name: str) -> Any:
    if name not in known_classes():
        raise NewerError(f"the class {name!r:.80}")
    return known_classes()[name]
