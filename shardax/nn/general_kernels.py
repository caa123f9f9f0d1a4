"""Finding the kernels of `LinearGeneral` and `DenseGeneral` layers, of which attention is made."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.trees import Leaf

_OF_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def owners_of(tree: Any) -> dict[int, nnx.Module]:
    """The module that holds each Variable, by the Variable's id."""
    return {
        id(held): node
        for _, node in nnx.iter_graph(tree)
        if isinstance(node, nnx.Module) and not isinstance(node, nnx.List | nnx.Dict)
        for held in vars(node).values()
        if isinstance(held, nnx.Variable)
    }


def features_of_layer(layer: Any) -> Features | None:
    """Those of an `nnx.LinearGeneral` that multiplies by one matrix."""
    if not isinstance(layer, nnx.LinearGeneral) or layer.batch_axis:
        return None
    return Features(tuple(layer.in_features), tuple(layer.out_features))


def general_kernels(leaves: Sequence[Leaf], owners: dict[int, nnx.Module]) -> dict[str, Features]:
    """The features of each such kernel, by path."""
    found = {}
    shapes = {leaf.keys: kernel_shape(leaf.value) for leaf in leaves if leaf.variable is None}
    for leaf in leaves:
        if leaf.keys[-1:] != ("kernel",):
            continue
        features = getattr(leaf.value, "features", None) or (
            features_in_linen(leaf.keys, shapes)
            if leaf.variable is None
            else features_of_layer(owners.get(id(leaf.variable)))
        )
        if features is not None:
            found[leaf.path] = features
    return found


def features_in_linen(
    keys: tuple[Any, ...], shapes: dict[tuple[Any, ...], tuple[int, ...]]
) -> Features | None:
    """Variables show no types. Attention shows in its four names, and another layer in its bias.

    Whatever is taken for the matrix, the layer gets its kernel back in its own shape.
    """
    shape, bias = shapes[keys], shapes.get((*keys[:-1], "bias"), ())
    if len(shape) < 3:
        return None
    if all((*keys[:-2], name, "kernel") in shapes for name in _OF_ATTENTION) and keys[-2] in _OF_ATTENTION:
        query = shapes[*keys[:-2], "query", "kernel"]
        # Four plain layers of a scan have the same names.
        if len(shapes.get((*keys[:-2], "out", "bias"), ())) != len(query) - 1:
            return Features.of(shape, *_OF_ATTENTION[keys[-2]])
    is_stack = len(bias) > 1 and bias[0] == shape[0]
    if bias and bias == shape[-len(bias) :] and not is_stack and (len(bias) > 1 or len(shape) == 3):
        return Features.of(shape, len(shape) - len(bias), len(bias)) if len(bias) < len(shape) else None
    return None
