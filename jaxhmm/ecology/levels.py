"""A parameter's natural values at each combination of its factors' levels."""

import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxhmm.data import Table
from jaxhmm.ecology.marked.study import factor
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.effects import Regression
from jaxhmm.parameters.layout import Kind
from jaxhmm.parameters.links import PROBABILITY, SIMPLEX
from jaxhmm.parameters.quantities import Quantities, logits

MOST_COMBINATIONS = 200


def by_level(parameter: Parameter, states: names.Names) -> Iterator[Quantities]:
    """Such as `survival | sex=F`. Nothing unless its formulas read only factors."""
    effects = [effect for effect in parameter.effects if isinstance(effect, Regression)]
    levels = {name: own for effect in effects for name, own in effect.design.levels}
    inputs = {name for effect in parameter.effects for name in effect.inputs}
    count = math.prod(map(len, levels.values()))
    if not inputs or inputs != levels.keys() or count > MOST_COMBINATIONS:
        return
    codes = np.indices([len(own) for own in levels.values()]).reshape(len(levels), -1)
    table = Table(dict(zip(levels, map(factor, codes, levels.values()), strict=True)), count)
    working = parameter.working_at(parameter.encode(table, parameter.read(table), table.is_real)[1])
    if parameter.link == SIMPLEX:
        link, values = PROBABILITY, logits(working)
    elif parameter.spec.usual.is_probability:
        link, values = PROBABILITY, working[0] - working[1]
    else:
        link, values = parameter.link, parameter.link.to_real(working)

    is_shown = np.isin(parameter.layout.kinds, (Kind.FREE, Kind.REFERENCE))
    for effect in effects:
        is_shown = is_shown | (effect.layout.slots >= 0)
    entries = [
        names.entry_name(parameter, tuple(x), states) for x in np.argwhere(is_shown).tolist()
    ]
    conditions = [
        ", ".join(f"{name}={level}" for name, level in zip(levels, combination, strict=True))
        for combination in itertools.product(*levels.values())
    ]
    labels = [f"{entry} | {condition}" for entry in entries for condition in conditions]
    shown = jnp.reshape(values, (count, -1))[:, np.flatnonzero(is_shown)]
    yield Quantities(labels, link, shown.T.ravel())
