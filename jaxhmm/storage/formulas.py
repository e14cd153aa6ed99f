"""Which formulas are safe to take from a file. formulaic runs their terms as Python."""

import ast
import re

from jaxhmm.data.design import Design
from jaxhmm.data.formulas import parse
from jaxhmm.data.penalised import SmoothTerm
from jaxhmm.data.transforms import TRANSFORMS

_FORMULAIC = """
    C I Q bs cc center cr cs exp exp10 exp2 log log10 log2 poly scale standardize
    Diff Helmert Poly Sum Treatment
    contr.SAS contr.diff contr.helmert contr.poly contr.sum contr.treatment
"""
_NUMPY = """
    abs arccos arcsin arcsinh arctan arctan2 ceil clip cos cosh deg2rad e exp expm1 floor hypot inf
    log log10 log1p log2 logical_and logical_not logical_or maximum minimum mod pi power radians
    round sign sin sinh sqrt square tan tanh where
"""
ALLOWED = frozenset([*TRANSFORMS, *_FORMULAIC.split(), *(f"np.{x}" for x in _NUMPY.split())])

_PLAIN_SYNTAX = (
    ast.BinOp,
    ast.Compare,
    ast.List,
    ast.Load,
    ast.Tuple,
    ast.UnaryOp,
    ast.cmpop,
    ast.operator,
    ast.unaryop,
)
# formulaic pastes a call's text into a string of code, which these could break out of.
_QUOTING = re.compile(r"""["'`\\]""")


def holds_formulas(cls: type, field: str, is_in_formulas: bool) -> bool:
    """Whether any text in this field, however deep, may come to be read as a formula."""
    is_inherited = is_in_formulas and cls is not Design  # whose other fields are only names
    return is_inherited or "formula" in field or field == "argument"


def may_be_formula(text: str, is_in_formulas: bool) -> bool:
    return is_in_formulas or text.lstrip().startswith("~")


def unsafe_part(text: str) -> str | None:
    """The first thing in a formula that is neither a column nor an allowed transform."""
    from formulaic.utils.code import sanitize_variable_names

    try:
        formula = parse(text)  # which evaluates nothing
    except (SyntaxError, ValueError):  # so it is never evaluated either
        return None
    # The very trees that run: jaxhmm's own in a simulation, and formulaic's on data.
    trees, aliases = [tree for _, tree in formula.expressions], {}
    for factor in (factor for term in formula.parsed for factor in term.factors):
        if factor.eval_method.value == "python":
            code = sanitize_variable_names(factor.expr, {}, own := {})
            trees.append(ast.parse(code, mode="eval").body)
            aliases |= own
    columns = {alias for alias, name in aliases.items() if name in formula.variables}
    for tree in trees:
        if (node := _first_unsafe(tree, columns | set(formula.variables))) is not None:
            return ast.unparse(node)
    smooths = [term.argument for term in formula.shrunk if isinstance(term, SmoothTerm)]
    return next(filter(None, map(unsafe_part, smooths)), None)


def _first_unsafe(node: ast.AST, columns: set[str]) -> ast.AST | None:
    match node:
        case ast.Name(name) if name in columns:
            return None
        case ast.Name() | ast.Attribute():
            return None if ast.unparse(node) in ALLOWED else node
        case ast.Constant(str(text)):
            return None if text.isprintable() and not _QUOTING.search(text) else node
        case ast.Constant(int() | float() | None):
            return None
        case ast.Call(function) if ast.unparse(function) not in ALLOWED:
            return function
        case ast.keyword(name) if name is None or name.startswith("_"):
            return node
        case _ if not isinstance(node, (ast.Call, ast.keyword, *_PLAIN_SYNTAX)):
            return node
    found = (_first_unsafe(child, columns) for child in ast.iter_child_nodes(node))
    return next(filter(None, found), None)
