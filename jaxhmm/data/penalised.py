"""The terms of a formula whose coefficients are shrunk: `s(x)` and `re(id)`."""

import ast
import copy
from typing import Any, NamedTuple

NAMES = ("s", "re")
DEFAULT_KNOTS, FEWEST_KNOTS, MOST_KNOTS = 10, 3, 100


class SmoothTerm(NamedTuple):
    label: str
    argument: str
    """A formula of one column."""
    n_knots: int
    period: float | None


class GroupTerm(NamedTuple):
    label: str
    column: str


def is_penalised(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in NAMES


def read_term(text: str, call: Any) -> SmoothTerm | GroupTerm:
    """From a call of `s` or `re` in the formula `text`."""
    if call.func.id == "s":
        return _smooth(text, call)
    if call.keywords or len(call.args) != 1 or not isinstance(call.args[0], ast.Name):
        raise ValueError(f"In {text!r}, re takes the name of one column, as in re(id).")
    return GroupTerm(ast.unparse(call), call.args[0].id)


def _smooth(text: str, call: ast.Call) -> SmoothTerm:
    options: dict[Any, Any] = {x.arg: getattr(x.value, "value", None) for x in call.keywords}
    are_numbers = all(isinstance(x, int | float) and x > 0 for x in options.values())
    is_known = options.keys() <= {"k", "period"} or options.keys() <= {"df", "period"}
    if len(call.args) != 1 or not are_numbers or not is_known:
        raise ValueError(
            f"In {text!r}, s takes one covariate, and may take positive numbers for period and "
            "for either k or df, as in s(hour, k=8, period=24)."
        )
    n_knots = options.get("k", options.get("df", DEFAULT_KNOTS - 1) + 1)
    if not isinstance(n_knots, int) or not FEWEST_KNOTS <= n_knots <= MOST_KNOTS:
        raise ValueError(
            f"In {text!r}, s has {n_knots} knots; k, which is df + 1, must be a whole number from "
            f"{FEWEST_KNOTS} to {MOST_KNOTS}."
        )
    (covariate,) = call.args
    code = quoted(covariate) if isinstance(covariate, ast.Name) else f"I({quoted(covariate)})"
    label = f"s({ast.unparse(covariate)})"
    return SmoothTerm(label, f"~ 0 + {code}", n_knots, options.get("period"))


def told_apart(text: str, terms: list[Any]) -> list[SmoothTerm | GroupTerm]:
    """Of several smooths of one covariate, as a trend and a season are, a cycle has its period."""
    labels, named = [term.label for term in terms], {}
    for term in terms:
        if labels.count(term.label) > 1 and getattr(term, "period", None):
            term = term._replace(label=f"{term.label[:-1]}, period={term.period:g})")
        if named.setdefault(term.label, term) is not term:
            raise ValueError(f"The formula {text!r} has {term.label} twice.")
    return list(named.values())


def quoted(expression: ast.expr) -> str:
    """As a formula's text, with backticks around the names that need them."""
    expression = copy.deepcopy(expression)
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and not node.id.isidentifier():
            node.id = f"`{node.id}`"
    return ast.unparse(expression)
