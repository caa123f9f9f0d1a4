"""The stock NNX or Linen layer that holds each parameter of a model."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.layouts.features import kernel_shape
from shardax.layouts.trees import Keys, dotted, flatten, is_maker

_COLLECTIONS = ("params", "batch_stats")


@dataclasses.dataclass(frozen=True)
class ParameterPath:
    """One path to an array that a checkpoint must hold.

    Attributes:
        path: As in a rule table.
        name: The same without Linen's collection, as `rename` has it.
        shape: The logical shape.
        layer: The module that holds it, or None.
        parent: The module that holds that layer, or None.
    """

    path: str
    name: str
    shape: tuple[int, ...]
    layer: Tree
    parent: Tree


def is_stock(layer: object, *kinds: str) -> bool:
    """Returns whether `layer` is an instance of NNX's or Linen's class of any of these names."""
    return any(isinstance(layer, getattr(api, kind, ())) for api in (nnx, linen) for kind in kinds)


def parameters_of(like: Tree) -> list[ParameterPath]:
    """Returns the parameters of a model, or of the function that builds one, in the order of their definition."""
    if isinstance(like, linen.Module):
        raise ConfigError(
            "A Linen module has no parameters before it is called. Pass `lambda: net.init(key, inputs)`."
        )
    found: list[ParameterPath] = []
    if is_maker(like):
        jax.eval_shape(lambda: found.extend(_parameters(like)))
    else:
        found += _parameters(lambda: like)
    if all(parameter.layer is None for parameter in found):
        raise ConfigError(
            "Rules follow from the types of layers, and this tree shows none. Pass an NNX model or the function "
            "that builds it, or for Linen `lambda: net.init(key, inputs)`."
        )
    return found


def nnx_modules(node: object, keys: Keys = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Tree]]:
    """Yields each NNX module under each of its paths, in the order of definition. `above` guards against cycles."""
    if id(node) in above or isinstance(node, nnx.Variable):
        return
    if isinstance(node, nnx.Module):
        yield keys, node
    children: Iterable[tuple[Any, object]] = ()
    if isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, (list, tuple, nnx.List)):
        children = enumerate(node)
    elif isinstance(node, nnx.Module):
        children = vars(node).items()
    for name, child in children:
        yield from nnx_modules(child, (*keys, name), (*above, id(node)))


def ancestors(path: str) -> list[str]:
    """Returns the paths above `path`, from the root on: `["", "a", "a.b"]` for `a.b.c`."""
    steps = path.split(".")
    return [".".join(steps[:count]) for count in range(len(steps))]


def within_collection(path: str) -> str:
    """Returns a path in Linen's variables without its collection."""
    steps = path.split(".")
    start = next((index + 1 for index, step in enumerate(steps[:-1]) if step in _COLLECTIONS), 0)
    return ".".join(steps[start:])


def _parameters(make: Callable[[], Tree]) -> list[ParameterPath]:
    """Builds the model. NNX modules are found in the result, and Linen's as they are called."""
    linen_by_path: dict[str, object] = {}

    def note(
        call: Callable[..., Tree], args: Tree, kwargs: Tree, context: linen.module.InterceptorContext
    ) -> Tree:
        if context.module.scope is not None:
            linen_by_path.setdefault(dotted(context.module.path), context.module)
        return call(*args, **kwargs)

    with linen.intercept_methods(note):
        tree = make()
    nnx_by_path = {dotted(keys): module for keys, module in nnx_modules(tree)}
    modules: Mapping[str, object] = nnx_by_path or linen_by_path
    order = {path: index for index, path in enumerate(modules)}
    found = []
    for leaf in flatten(tree)[0]:
        if leaf.transient or (not nnx_by_path and leaf.keys[0] in ("cache", "intermediates")):
            continue
        for path in (leaf.path, *leaf.aliases):
            name = path if nnx_by_path else within_collection(path)
            owner = name.rpartition(".")[0]
            parent = modules.get(owner.rpartition(".")[0]) if owner else None
            found.append(ParameterPath(path, name, kernel_shape(leaf.value), modules.get(owner), parent))
    return sorted(found, key=lambda parameter: order.get(parameter.name.rpartition(".")[0], len(order)))
