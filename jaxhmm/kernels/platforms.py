"""Which kind of processor a computation will run on, and the sizes that suit it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend.core import Primitive, get_opaque_trace_state, jaxpr_as_fun
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

from jaxhmm.precision import is_traced


class Budget(NamedTuple):
    """The sizes at which a kind of processor runs best. Sizes count numbers, not bytes."""

    is_cpu: bool
    message: int
    """The size of one step's messages in all lanes."""
    fewest_lanes: int
    most_lanes: int
    block: int
    """The size of one block's densities."""
    shortest_chunk: int
    storage: int
    """The most that a forward pass may store, where that saves a costly second one."""
    reruns: int = 2
    """How often a repair may run through a short chunk."""
    transfers: int = 0
    """The size of all chunks' transfer matrices, where they are worth their N³ work."""
    unroll: int = 1
    """How many rows one iteration of a loop takes."""

    def shared_by(self, copies: int) -> "Budget":
        """With room for this many copies of each array."""
        names = "block", "storage", "transfers"
        return self._replace(**{name: getattr(self, name) // copies for name in names})


WIDE = {"xla_cpu_prefer_vector_width": 512}
CPU = Budget(True, 2**10, 64, 256, block=2**18, shortest_chunk=512, storage=2**25)
# An accelerator waits for each iteration of a loop, so lanes are as many as its memory serves in
# about that time. These sizes are reasoned, not tuned: benchmarks/gpu.py sweeps them.
ACCELERATOR = Budget(
    False,
    2**20,
    64,
    2**17,
    block=2**25,
    shortest_chunk=96,
    storage=2**26,
    reruns=16,
    transfers=2**22,
    unroll=2,
)


def budget_of(platform: str) -> Budget:
    return CPU if platform == "cpu" else ACCELERATOR


def expected_budget(inputs: PyTree = None) -> Budget:
    """For the device where JAX will run a computation on these arrays, or else by default."""
    if jax.default_backend() == "cpu":
        return CPU
    for x in jax.tree.leaves(inputs):
        if isinstance(x, jax.Array) and not is_traced(x) and x.committed:
            return budget_of(next(iter(x.devices())).platform)
    default: Any = jax.config.jax_default_device or jax.default_backend()  # pyright: ignore[reportAttributeAccessIssue]
    return budget_of(getattr(default, "platform", default))


def with_wide_vectors(jit: Callable[..., Any] = jax.jit, **options: Any) -> Callable[..., Any]:
    """A `jit` that lets XLA fill a CPU's AVX-512 registers, of which it uses half by default.

    Only an outermost `jit` can ask for that, so inside the caller's it is a plain one.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        plain, wide = jit(function, **options), jit(function, compiler_options=WIDE, **options)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            state = get_opaque_trace_state()
            with jax.core.eval_context():
                is_outermost = state == get_opaque_trace_state()
            can_widen = is_outermost and jax.default_backend() == "cpu"
            return (wide if can_widen else plain)(*arguments, **keywords)

        return call

    return decorate


def for_platform(function: Callable[[Budget, Any], PyTree], inputs: PyTree) -> PyTree:
    """`function(budget, inputs)`, with the budget of the platform that it is compiled for.

    `lax.platform_dependent` would trace both versions every time. Here the unexpected one is traced
    only if it is lowered. The result has no derivative and no rule for `vmap`.
    """
    leaves, structure = jax.tree.flatten(inputs)
    types, has_x64 = list(map(jax.typeof, leaves)), jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]

    @functools.cache
    def trace(budget: Budget) -> Any:
        def flat(*leaves: Array) -> PyTree:
            return function(budget, jax.tree.unflatten(structure, leaves))

        with jax.enable_x64(has_x64):
            return jax.make_jaxpr(flat, return_shape=True)(*types)

    expected = expected_budget()
    jaxpr, shapes = trace(expected)
    if is_traced(jaxpr.consts):  # what a user's function closes over will be gone by then
        return function(expected, inputs)
    results = _deferred.bind(*leaves, trace=trace, expected=expected)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(budget: Budget | None, *leaves: Array, trace: Callable, expected: Budget) -> Any:
    return jaxpr_as_fun(trace(budget or expected)[0])(*leaves)


def _describe(*_: Any, trace: Callable, expected: Budget) -> Any:
    jaxpr = trace(expected)[0]
    return jaxpr.out_avals, jaxpr.effects


_deferred = Primitive("for_platform")
_deferred.multiple_results = True
_deferred.def_impl(functools.partial(_evaluate, None))
_deferred.def_effectful_abstract_eval(_describe)
mlir.register_lowering(_deferred, mlir.lower_fun(functools.partial(_evaluate, ACCELERATOR)))
mlir.register_lowering(_deferred, mlir.lower_fun(functools.partial(_evaluate, CPU)), "cpu")
