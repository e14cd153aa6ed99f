"""What a formula's text says, before any data."""

import ast
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from jaxhmm.data import penalised
from jaxhmm.data.covariates import name_lags
from jaxhmm.data.transforms import TRANSFORMS

BASES = {"C": 0, "bs": 1, "cc": 1, "cr": 1, "cs": 1, "cyclic": 2, "poly": 1}
"""The functions that give many columns, and the place of the argument that says how many."""
SUMMARIES = (
    "mean",
    "average",
    "median",
    "std",
    "var",
    "min",
    "max",
    "sum",
    "quantile",
    "percentile",
)


@dataclasses.dataclass(frozen=True)
class Formula:
    parsed: Any
    """formulaic's."""
    has_intercept: bool
    variables: tuple[str, ...]
    """The columns that it reads."""
    as_factors: frozenset[str]
    """Those that it wraps in `C`."""
    expressions: tuple[tuple[str, ast.expr], ...]
    """Each factor, by formulaic's name for it."""
    shrunk: tuple[penalised.SmoothTerm | penalised.GroupTerm, ...]
    """Its smooths and random effects, which all the above leaves out."""

    def most_columns(self, n_levels: Mapping[str, int]) -> int:
        """A bound on the width of its design, given the levels of the columns that are factors."""
        widths = {text: _width(tree, n_levels) for text, tree in self.expressions}
        return sum(math.prod(widths.get(x.expr, 1) for x in term.factors) for term in self.parsed)


def _width(expression: ast.expr, n_levels: Mapping[str, int]) -> int:
    if isinstance(expression, ast.Name):
        return n_levels.get(expression.id, 1)
    if not isinstance(expression, ast.Call) or (name := ast.unparse(expression.func)) not in BASES:
        return 1
    if name == "C":
        return _width(expression.args[0], n_levels) if expression.args else 1
    sizes = expression.args[BASES[name] :][:1]
    sizes += [x.value for x in expression.keywords if x.arg in ("df", "degree")]
    given = [getattr(size, "value", None) for size in sizes]
    return max([1, *(size for size in given if isinstance(size, int))])


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    import formulaic
    from formulaic.errors import FormulaicError
    from formulaic.transforms import TRANSFORMS as BUILT_IN

    try:
        parsed: Any = formulaic.Formula.from_spec(name_lags(text))
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula {text!r} cannot be read: {error}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise ValueError(f"The formula {text!r} must have only a right side, like '~ temp'.")

    plain, shrunk = _split(text, parsed)
    parsed = formulaic.SimpleFormula(plain)
    factors = [factor for term in parsed for factor in term.factors]
    expressions = {x.expr: _expression(x) for x in factors if x.eval_method.value != "literal"}
    nodes = [node for expression in expressions.values() for node in ast.walk(expression)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    for call in calls:
        _check_call(text, call, {*TRANSFORMS, *BUILT_IN, *penalised.NAMES})
    if any(len(term.factors) > 1 and re.search(r"\boffset\(", str(term)) for term in parsed):
        raise ValueError(f"In {text!r}, an offset is part of an interaction.")
    # Neither a function nor a contrast, as in `C(soil, Sum)`, is a column.
    contrasts = [
        x
        for call in calls
        if ast.unparse(call.func) == "C"
        for x in (*call.args[1:], *call.keywords)
    ]
    others = [call.func for call in calls] + [node for x in contrasts for node in ast.walk(x)]
    names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in others]
    wrapped = [call.args[0] for call in calls if ast.unparse(call.func) == "C" and call.args]
    return Formula(
        parsed,
        any(factor.expr == "1" for factor in factors),
        tuple(name for name in dict.fromkeys(names) if name != "np"),
        frozenset(node.id for node in wrapped if isinstance(node, ast.Name)),
        tuple(expressions.items()),
        tuple(shrunk),
    )


def _split(text: str, parsed: Any) -> tuple[list[Any], list[Any]]:
    """The terms that formulaic evaluates, and the smooths and random effects."""
    plain, shrunk = [], []
    for term in parsed:
        first = _expression(term.factors[0])
        if len(term.factors) == 1 and penalised.is_penalised(first):
            shrunk.append(penalised.read_term(text, first))
        else:
            plain.append(term)
    lines = {f"s({term})" for term in plain}
    for smooth in (own for own in shrunk if isinstance(own, penalised.SmoothTerm)):
        parse(smooth.argument)
        if smooth.period is None and smooth.label in lines:
            raise ValueError(
                f"In {text!r}, {smooth.label} has its own linear term. Drop the other."
            )
    return plain, penalised.told_apart(text, shrunk)


def _expression(factor: Any) -> ast.expr:
    return _syntax(factor.expr) if factor.eval_method.value == "python" else ast.Name(factor.expr)


def _syntax(code: str) -> ast.expr:
    """Python's tree of a factor, in which a name between backticks is a name like any other."""
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        quoted[f"_quoted{len(quoted)}"] = match[1] or match[3]
        return next(reversed(quoted))

    tree = ast.parse(re.sub(r"""`([^`]+)`|\bQ\((['"])(.+?)\2\)""", alias, code), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def _check_call(text: str, call: ast.Call, known: set[str]) -> None:
    if isinstance(call.func, ast.Attribute) and call.func.attr.removeprefix("nan") in SUMMARIES:
        raise ValueError(
            f"In {text!r}, {call.func.attr} would change with the data that the model is applied "
            "to. Use center(x) or scale(x), which remember theirs, or write the number."
        )
    if not isinstance(call.func, ast.Name):
        return
    name, keywords = call.func.id, {keyword.arg for keyword in call.keywords}
    if name == "lag":
        raise ValueError(f"In {text!r}, lag takes a column and a whole number: log(lag(x, 1)).")
    if name in penalised.NAMES:
        raise ValueError(
            f"In {text!r}, {name}(...) is inside an interaction or a function, but must be a term "
            "by itself."
        )
    if name == "cc" and not {"lower_bound", "upper_bound"} <= keywords:
        raise ValueError(
            f"In {text!r}, cc would take its period from the data's range, so that the last hour "
            "is the first. Use cyclic(x, period, df), or give lower_bound and upper_bound."
        )
    if name not in known:
        raise ValueError(
            f"In {text!r}, {name} is none of the functions {', '.join(sorted(known))}."
        )
