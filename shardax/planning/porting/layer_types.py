"""The stock NNX or Linen layer that holds each parameter of a model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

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
    layer: Any
    parent: Any


def is_stock(layer: Any, *kinds: str) -> bool:
    """Returns whether `layer` is an instance of NNX's or Linen's class of any of these names."""
    return any(isinstance(layer, getattr(api, kind, ())) for api in (nnx, linen) for kind in kinds)


def parameters_of(like: Any) -> list[ParameterPath]:
    """Returns those of a model, or of the function that builds one, in the order in which it defines them."""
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


def nnx_modules(node: Any, keys: Keys = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Any]]:
    """Yields each NNX module under each of its paths, in the order of definition."""
    if id(node) in above or isinstance(node, nnx.Variable):
        return
    if isinstance(node, nnx.Module):
        yield keys, node
    children: Any = ()
    if isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, (list, tuple, nnx.List)):
        children = enumerate(node)
    elif isinstance(node, nnx.Module):
        children = vars(node).items()
    for name, child in children:
        yield from nnx_modules(child, (*keys, name), (*above, id(node)))


def within_collection(path: str) -> str:
    """Returns a path in Linen's variables without its collection."""
    steps = path.split(".")
    start = next((index + 1 for index, step in enumerate(steps[:-1]) if step in _COLLECTIONS), 0)
    return ".".join(steps[start:])


def _parameters(make: Callable[[], Any]) -> list[ParameterPath]:
    called: dict[str, Any] = {}

    def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None:
            called.setdefault(dotted(context.module.path), context.module)
        return call(*args, **kwargs)

    with linen.intercept_methods(note):
        tree = make()
    held = {dotted(keys): module for keys, module in nnx_modules(tree)}
    modules = held or called
    order = {path: index for index, path in enumerate(modules)}
    found = []
    for leaf in flatten(tree)[0]:
        if leaf.transient or (not held and leaf.keys[0] in ("cache", "intermediates")):
            continue
        for path in (leaf.path, *leaf.aliases):
            name = path if held else within_collection(path)
            owner = name.rpartition(".")[0]
            parent = modules.get(owner.rpartition(".")[0]) if owner else None
            found.append(ParameterPath(path, name, kernel_shape(leaf.value), modules.get(owner), parent))
    return sorted(found, key=lambda parameter: order.get(parameter.name.rpartition(".")[0], len(order)))
