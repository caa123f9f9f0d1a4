"""Which weights of a tree a format, or a table of formats, applies to."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from flax import nnx

from shardax.errors import QuantizationError, ShardaxError
from shardax.layouts.globs import Globs
from shardax.layouts.trees import Leaf
from shardax.nn.experts import Experts
from shardax.quant.formats import Format

Formats: TypeAlias = Format | Mapping[str, Format | None]

_LAYERS = (nnx.Linear, nnx.Embed, Experts)
_WEIGHTS = ("kernel", "embedding")


def chosen_formats(
    tree: Any, leaves: Sequence[Leaf], formats: Formats, problems: list[ShardaxError]
) -> list[Format | None]:
    """The format for each of the `leaves` of `tree`, or None to leave it as it is.

    A format alone means every linear, embedding and expert weight. A glob matches a weight's path or its
    layer's, and can also pick a matrix that no known layer holds, but never a bias or a norm.
    """
    table = Globs(formats if isinstance(formats, Mapping) else {"*": formats})
    for glob, format in zip(table.globs, table.values, strict=True):
        if not isinstance(format, Format) and (format is not None or formats is None):
            raise QuantizationError(
                f"The format for {glob!r} is {format!r}. Expected one such as sx.Affine(4, 64)."
            )
    owners = _owners(tree)
    chosen: list[Format | None] = []
    candidates: list[tuple[str, ...]] = []
    for leaf in leaves:
        if not _can_be_packed(leaf, owners.get(id(leaf.variable)), named=isinstance(formats, Mapping)):
            chosen.append(None)
            continue
        layers = (name.rpartition(".")[0] for name in leaf.names if name.endswith(_WEIGHTS))
        candidates.append((*leaf.names, *layers))
        chosen.append(table.get(candidates[-1]))
    for glob in table.globs:
        alone = Globs({glob: True})
        if not any(map(alone.get, candidates)):
            known = f"such as {candidates[-1][0]}" if candidates else "of which the tree has none"
            problems.append(
                QuantizationError(
                    f"{glob!r} matches no linear, embedding or expert weight, {known}. "
                    "Name the weights as {glob over dotted paths: format}."
                )
            )
    return chosen


def _owners(tree: Any) -> dict[int, nnx.Module]:
    """The module that holds each Variable, by the Variable's id."""
    return {
        id(held): node
        for _, node in nnx.iter_graph(tree)
        if isinstance(node, nnx.Module) and not isinstance(node, nnx.List | nnx.Dict)
        for held in vars(node).values()
        if isinstance(held, nnx.Variable)
    }


def _can_be_packed(leaf: Leaf, owner: nnx.Module | None, named: bool) -> bool:
    if leaf.role != "parameter" or len(leaf.shape) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return False
    is_weight = bool(leaf.keys) and leaf.keys[-1] in _WEIGHTS
    if isinstance(owner, _LAYERS):
        return is_weight
    if owner is None:
        return named or not leaf.keys or (is_weight and len(leaf.shape) <= 3)
    # Other layers of Flax's or ours, such as convolutions and adapters, cannot run a packed weight.
    bases = type(owner).__mro__
    return named and not any(base.__module__.startswith(("flax.nnx.nn.", "shardax.")) for base in bases)
