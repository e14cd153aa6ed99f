"""Alpha, beta and gamma diversity, as effective numbers of species and of communities."""

import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float


def diversity(
    richness: Float[Array, ""],
    guilds: Float[Array, " guilds"],
    present: Float[Array, "seasons guilds"],
) -> dict[tuple[str, int | None], Float[Array, " seasons"]]:
    """By name and order, from the probability that a species is of a guild and at a given site.

    Gamma is the Hill number of the species' shares of all occurrences. The species at one site all
    occur there once, so that alpha is their mean number whatever the order.
    """
    alpha, n_species = richness * present.sum(1), richness * guilds
    shares = present / guilds / alpha[:, None]
    gammas = (
        jnp.full_like(alpha, richness),
        jnp.exp(entr(shares) @ n_species),
        1 / (shares**2 @ n_species),
    )
    return {
        ("alpha_diversity", None): alpha,
        **{("beta_diversity", order): gamma / alpha for order, gamma in enumerate(gammas)},
        **{("gamma_diversity", order): gamma for order, gamma in enumerate(gammas)},
    }
