"""Boxes in which a `FlatArray` passes whole through `nnx.update`, into a Variable that keeps its own metadata."""

from flax import nnx

from shardax.aliases import Tree
from shardax.layouts.flat_array import FlatArray


class Boxed(nnx.Variable):
    """The box for `nnx.Optimizer.update`, which takes bare pytree nodes apart and would store their parts."""

    def __init_subclass__(cls) -> None:
        """Leaves subclasses unregistered, so that JAX takes each for one leaf."""

    @classmethod
    def around(cls, array: FlatArray) -> nnx.Variable:
        return cls.from_metadata(array, _KeepMetadata(nnx.Variable(0).get_metadata()))


class PassThisToSxAttach(Boxed):
    """The box for Orbax, which needs one leaf for each that it has stored. JAX refuses it, and shows this name."""


class _KeepMetadata(dict[str, object]):
    """Metadata that never compares unequal, so that `nnx.update` leaves the Variable's own in place."""

    def __ne__(self, other: object) -> bool:
        return False


def unboxed(node: Tree) -> Tree:
    """Returns what a box holds, and any other node as it is."""
    return node.get_raw_value() if isinstance(node, Boxed) else node
