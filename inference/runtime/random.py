"""PRNG keys, and variates computed from uniform variates.

Each call of JAX's generator is slow to compile, so a program draws all its uniform variates in one call.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

#: Each proposal is accepted with probability 0.95 or more, so all are rejected less than once in 10^15.
GAMMA_PROPOSAL_COUNT = 12


def make_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return the data of `count` PRNG keys for `wrap_key`, drawn from `rng` without compiling anything."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def wrap_key(key_data: Array) -> Array:
    """Return the JAX PRNG key for `key_data`, a row of `make_keys`."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def transform_to_normal(uniform: Array) -> Array:
    """Return a standard normal variate for each variate in `uniform`."""
    return lax.optimization_barrier(2**0.5 * lax.erf_inv(2 * uniform - 1))


def transform_to_gumbel(uniform: Array) -> Array:
    """Return a standard Gumbel variate for each variate in `uniform`."""
    return -jnp.log(-jnp.log(uniform))


def sample_log_gamma(shape: Float[Array, " n"], uniform: Float[Array, "proposal n"]) -> Float[Array, " n"]:
    """Return the logs of Gamma(`shape`, 1) variates, for shapes of at least one (Marsaglia and Tsang, 2000).

    `uniform` has two rows for each of `GAMMA_PROPOSAL_COUNT` proposals. Evaluating them all at once avoids the
    nested loops of `jax.random.gamma`, which take a tenth of a chain's compilation time.
    """
    normal = transform_to_normal(uniform[::2])
    acceptance_uniform = uniform[1::2]
    d = jnp.maximum(shape, 1.0) - 1 / 3
    log_v = 3 * jnp.log1p(normal / jnp.sqrt(9 * d))
    is_accepted = jnp.log(acceptance_uniform) < normal**2 / 2 + d * (log_v - jnp.expm1(log_v))
    return jnp.log(d) + jnp.take_along_axis(log_v, is_accepted.argmax(0)[None], 0)[0]
