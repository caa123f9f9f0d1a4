"""Refusing to train a model whose config asks for dropout or jitter, which the layers do not apply."""

import functools
from typing import NoReturn

import jax

from shardax.errors import TrainingError


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_gradient(settings: tuple[str, ...], hidden: jax.Array) -> jax.Array:
    """Returns `hidden`, and raises if that is differentiated. `settings` are those that ask for noise."""
    return hidden


@without_gradient.defjvp
def _refuse(settings: tuple[str, ...], primals: object, tangents: object) -> NoReturn:
    raise TrainingError(
        f"The model's config sets {' and '.join(settings)}, which transformers applies in training and shardax does "
        "not. To train without it, set `model.deterministic = True`, which leaves the dropout of adapters on."
    )
