"""Making a model's own layers run the packed weights and the adapters that were put into them."""

import functools
from typing import Any, TypeVar

from flax import nnx

from shardax.layouts.composite import Frozen
from shardax.nn.decoded import Decoded
from shardax.nn.embed import Embed
from shardax.nn.linear import Linear
from shardax.nn.linear_general import LinearGeneral
from shardax.nn.matrices import runs_packed
from shardax.quant.packed import PackedArray
from shardax.quant.packed_kernel import PackedKernel

Model = TypeVar("Model")

_REPLACEMENTS = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Embed: Embed}


def bind_packed(tree: Model) -> Model:
    """Makes each module that holds a packed weight able to compute with it, and returns `tree`.

    Layers and Variables change class in place, so paths, ties and settings stay.
    """
    modules = [node for _, node in nnx.iter_graph(tree) if isinstance(node, nnx.Module)]
    for module in modules:
        for name, held in vars(module).items():
            weight = held.get_raw_value() if isinstance(held, nnx.Variable) else held
            if not isinstance(weight, PackedArray):
                continue
            if type(held) is Frozen:
                object.__setattr__(held, "__class__", Decoded)
            if runs_packed(module, name):
                adopt(module)
            elif isinstance(held, nnx.Variable):
                held.set_raw_value(PackedKernel.of(weight, weight.features))
    return tree


def adopt(layer: nnx.Module) -> None:
    """Gives a stock linear or embedding layer, or a subclass of one, the behaviour of ours."""
    for stock, ours in _REPLACEMENTS.items():
        if type(layer) is stock:
            object.__setattr__(layer, "__class__", ours)
        elif isinstance(layer, stock):
            mix_in(layer, ours)


def mix_in(module: nnx.Module, ours: type) -> None:
    """Gives `module` a class that derives from its own and from `ours`."""
    if not isinstance(module, ours):
        own: Any = type(module)
        object.__setattr__(module, "__class__", _spliced(own, ours))


@functools.cache
def _spliced(subclass: Any, ours: type) -> type:
    # Ours comes between the subclass and the stock layer, so that `super().__call__` reaches it.
    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        # Pickle would look this class up by its name, and find the subclass there.
        return (_blank, (subclass, ours), *subclass.__reduce_ex__(self, max(protocol, 2))[2:])

    return type(
        subclass.__name__, (subclass, ours), {"__module__": subclass.__module__, "__reduce_ex__": reduce}
    )


def _blank(subclass: type, ours: type) -> object:
    return object.__new__(_spliced(subclass, ours))
