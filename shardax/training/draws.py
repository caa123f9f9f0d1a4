"""Gives each microbatch or device random numbers of its own, where the loss sees one part of the batch at a time."""

from collections.abc import Callable, Collection, Sequence

import jax

from shardax.errors import TrainingError
from shardax.geometry.box import Shape
from shardax.jaxpr.dependencies import Draw, dependencies
from shardax.jaxpr.reader import Program
from shardax.layouts.flat_array import AnyArray, is_key_dtype
from shardax.training.arguments import could_be_key


def draws_of(program: Program) -> set[Draw]:
    """Returns the random draws that the results depend on. Each draw's `key` holds the positions of its inputs."""
    results = dependencies(program, [frozenset([position]) for position in range(len(program.inputs))])
    return {label for labels in results for label in labels if isinstance(label, Draw)}


def key_positions(arrays: Sequence[AnyArray], draws: Collection[Draw]) -> list[int]:
    """Returns the positions of the PRNG keys that are drawn from. Two uint32 are a key only if they are used as one."""
    used = frozenset().union(*(draw.key for draw in draws))
    return [position for position, array in enumerate(arrays) if position in used and could_be_key(array)]


def check_draws(
    draws: Collection[Draw], varying: Collection[int], has_rows: Callable[[Shape], bool], part: str
) -> None:
    """Raises if random numbers for the rows come from a key that none of the `varying` inputs goes into."""
    if any(has_rows(draw.shape) and draw.key.isdisjoint(varying) for draw in draws):
        raise TrainingError(
            f"The loss draws random numbers for its rows from a key that it closes over, so every {part} would get "
            "the same ones, such as one dropout mask. Pass the key as an argument of the loss."
        )


def folded(key: jax.Array, stream: jax.Array | int) -> jax.Array:
    """Returns a key, or an array of typed keys, for one of many independent streams."""
    if key.ndim and is_key_dtype(key.dtype):
        return jax.vmap(folded, (0, None))(key, stream)
    return jax.random.fold_in(key, stream)
