"""Making stock Flax layers run the packed weights that were put into them."""

import functools
from typing import Any, TypeVar

from flax import nnx

from shardax.nn.embed import Embed
from shardax.nn.linear import Linear
from shardax.nn.linear_general import LinearGeneral
from shardax.quant.packed import PackedArray

Tree = TypeVar("Tree")

_REPLACEMENTS: tuple[tuple[type, type, str], ...] = (
    (nnx.Linear, Linear, "kernel"),
    (nnx.LinearGeneral, LinearGeneral, "kernel"),
    (nnx.Embed, Embed, "embedding"),
)


def grouped_axis(path: str) -> int:
    """The axis of the weight at `path` that a product sums over, along which its groups run."""
    return -1 if path.endswith("embedding") else -2


def bind_packed(tree: Tree) -> Tree:
    """Turns each stock linear or embedding layer that holds a packed weight into the layer that runs it.

    The layers change class in place, so paths, ties and settings stay. Returns `tree`.
    """
    for _, node in nnx.iter_graph(tree):
        for stock, _, weight in _REPLACEMENTS:
            if isinstance(node, stock) and isinstance(_value(getattr(node, weight)), PackedArray):
                adopt(node)
    return tree


def adopt(layer: Any) -> None:
    """Gives a stock linear or embedding layer, or a subclass of one, the behaviour of ours."""
    for stock, ours, _ in _REPLACEMENTS:
        if isinstance(layer, stock) and not isinstance(layer, ours):
            own: Any = type(layer)
            kind = ours if own is stock else _spliced(own, ours)
            object.__setattr__(layer, "__class__", kind)


def _value(weight: Any) -> Any:
    return weight.get_raw_value() if isinstance(weight, nnx.Variable) else weight


@functools.cache
def _spliced(subclass: Any, ours: type) -> type:
    # Ours comes between the subclass and the stock layer, so that `super().__call__` reaches it.
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would look this class up by its name, and find the subclass there.
        return (_blank, (subclass, ours), *subclass.__reduce_ex__(self, max(protocol, 2))[2:])

    return type(
        subclass.__name__, (subclass, ours), {"__module__": subclass.__module__, "__reduce_ex__": reduce}
    )


def _blank(subclass: type, ours: type) -> Any:
    return object.__new__(_spliced(subclass, ours))
