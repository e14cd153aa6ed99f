"""A design matrix's columns computed anew in JAX, for covariates that a simulation draws."""

import ast
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.data.design import Design
from jaxhmm.data.formulas import parse
from jaxhmm.data.transforms import cosinor, offset

_ROW_BY_ROW = {
    name: getattr(jnp, name)
    for name in ("abs", "cos", "exp", "exp2", "log", "log2", "log10", "sin", "sqrt")
} | {"I": offset, "offset": offset, "cosinor": cosinor}


def recomputed(
    design: Design, matrix: Array, values: Mapping[str, Array], changed: Collection[str]
) -> Array:
    """The matrix at new values of the `changed` variables. A factor's are its levels' places."""
    expressions = dict(parse(design.formula).expressions)
    touched = [text for text, tree in expressions.items() if _names(tree) & set(changed)]
    pieces = {
        name: piece
        for text, tree in expressions.items()
        for name, piece in _pieces(design, text, tree, values)
    }

    def product(column: str) -> Any:
        factors = _split(column, pieces)
        if factors is None:
            raise ValueError(
                f"A simulation cannot feed its own output into {column!r} of {design.formula!r}. "
                f"It can into products of columns, plain factors, arithmetic, NumPy's elementwise "
                f"functions and {', '.join(_ROW_BY_ROW)}, and into s(...)."
            )
        return math.prod(pieces[name] for name in factors)

    columns: list[Any] = list(jnp.unstack(matrix, axis=-1))
    for k, column in enumerate(design.columns or ()):
        if any(re.search(rf"(^|:){re.escape(text)}($|[:\[])", column) for text in touched):
            columns[k] = product(column)
    if any(text.startswith("offset(") for text in touched):
        columns[-1] = sum(product(text) for text in expressions if text.startswith("offset("))
    return jnp.stack(columns, -1).astype(matrix.dtype)


def _names(tree: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _pieces(
    design: Design, text: str, tree: ast.expr, values: Mapping[str, Array]
) -> Iterator[tuple[str, Any]]:
    """The columns of one factor of a formula, by formulaic's names; none if JAX cannot tell."""
    levels = dict(design.levels)
    for name in levels.keys() & _names(tree):
        if ast.unparse(tree) in (name, f"C({name})"):
            for place, level in enumerate(levels[name]):
                indicator = jnp.where(jnp.isnan(values[name]), jnp.nan, values[name] == place)
                yield from ((f"{text}[{mark}{level}]", indicator) for mark in ("", "T."))
        return
    if isinstance(tree, ast.Name):
        yield text, values.get(tree.id, np.pi)
    elif all(_is_row_by_row(x.func) for x in ast.walk(tree) if isinstance(x, ast.Call)):
        # The very expression that formulaic has run on the data.
        code = compile(ast.Expression(tree), "<formula>", "eval")
        result = eval(code, _ROW_BY_ROW | {"np": jnp, "pi": np.pi}, dict(values))
        if isinstance(result, dict):
            yield from ((f"{text}[{key}]", own) for key, own in result.items())
        else:
            yield text, 1.0 * result


def _is_row_by_row(function: ast.expr) -> bool:
    name = ast.unparse(function)
    if not name.startswith("np."):
        return name in _ROW_BY_ROW
    name = name.removeprefix("np.")
    is_elementwise = isinstance(getattr(np, name, None), np.ufunc) or name in ("where", "clip")
    return is_elementwise and hasattr(jnp, name)


def _split(column: str, names: Collection[str]) -> list[str] | None:
    """The names that, joined by colons, make a column's. They may hold colons themselves."""
    if column in names:
        return [column]
    for name in names:
        if column.startswith(f"{name}:") and (rest := _split(column[len(name) + 1 :], names)):
            return [name, *rest]
    return None
