"""Checking what a loss function returns, raises and leaves in its model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from shardax.errors import ShardaxError, TrainingError
from shardax.jaxpr.dependencies import Constraint, Labels
from shardax.layouts.trees import Leaf, flatten
from shardax.training.arguments import name_of
from shardax.training.reductions import Mean


def split_result(result: Any, has_aux: bool) -> tuple[Mean, Any]:
    """The loss and the auxiliary output."""
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TrainingError(
            f"With has_aux=True the loss returns (loss, aux), but it returned {type(result).__name__}."
        )
    loss, aux = result if has_aux else (result, None)
    mean = loss if isinstance(loss, Mean) else Mean(loss, 1)
    numbers = all(
        isinstance(number, (jax.Array, int, float)) or hasattr(number, "dtype")
        for number in (mean.total, mean.count)
    )
    if (
        not numbers
        or jnp.shape(mean.total)
        or jnp.shape(mean.count)
        or not jnp.issubdtype(jnp.result_type(mean.total), jnp.floating)
    ):
        found = jax.tree.map(lambda number: f"{jnp.result_type(number)}{list(jnp.shape(number))}", loss)
        raise TrainingError(
            f"The loss must be a float scalar or sx.Mean of two scalars, but it is {found}. "
            "To return more, pass has_aux=True."
        )
    return Mean(jnp.asarray(mean.total), jnp.asarray(mean.count)), aux


def updated_variables(before: list[Leaf], tree: Any, watched: dict[int, Any]) -> dict[int, Any]:
    """The new values of the Variables that the loss replaced, if only by passing them through."""
    after = {leaf.path: leaf for leaf in flatten(tree)[0]}
    paths = {leaf.path for leaf in before}
    if added := [leaf for path, leaf in after.items() if path not in paths and leaf.variable is not None]:
        raise TrainingError(
            f"The loss added the Variable {name_of(added[0])}, but a sharded step keeps the model's "
            "structure. Take it out in the loss with nnx.pop, and return it as an auxiliary output."
        )
    updated = {}
    for index, old in watched.items():
        new = after[before[index].path].value if before[index].path in after else old
        if new is old:
            continue
        if jnp.shape(new) != old.shape:
            raise TrainingError(
                f"The loss changed the shape of {name_of(before[index])} from {old.shape} to "
                f"{jnp.shape(new)}, but a sharded step keeps the model's shapes."
            )
        if jnp.issubdtype(jnp.result_type(new), jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact):
            raise TrainingError(
                f"The loss stores floats in {name_of(before[index])}, which is {old.dtype}, but a sharded "
                "step keeps the model's dtypes. Start it as a float."
            )
        updated[index] = jnp.asarray(new, old.dtype)
    return updated


@contextlib.contextmanager
def pointing_to_whole_batch(manual_axes: tuple[str, ...]) -> Iterator[None]:
    """Explains JAX's errors about code that names the mesh axes of a `shard_map` that it cannot see."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        text = str(error).lower() if manual_axes and not isinstance(error, ShardaxError) else ""
        if "closing over" in text:
            raise TrainingError(
                "The loss closes over a model or an array that is split over Explicit mesh axes. Pass it as an "
                "argument, as in sx.value_and_grad(loss_fn)(model, reference, batch), or use whole_batch=True."
            ) from error
        if "manual" in text:
            raise _names_the_batch_axes(manual_axes) from error
        raise


def check_constraints(labels: Labels, manual_axes: tuple[str, ...]) -> None:
    """Raises what JAX would raise only when it compiles."""
    if not labels.isdisjoint(map(Constraint, manual_axes)):
        raise _names_the_batch_axes(manual_axes)


def _names_the_batch_axes(axes: tuple[str, ...]) -> TrainingError:
    return TrainingError(
        f"The loss runs on each device along {axes} by itself, so a sharding constraint, a logical rule or a "
        "shard_map in it cannot name those axes. Pass whole_batch=True."
    )
