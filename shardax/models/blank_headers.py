"""Finding the tensors that would store a model that has no checkpoint, by running its rules backwards on shapes."""

from collections.abc import Iterable, Iterator

import jax

from shardax.errors import ExportError
from shardax.geometry.box import Shape
from shardax.io.formats.arrays import open_arrays
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.trees import Leaf, flatten
from shardax.models.decoder import Decoder
from shardax.planning.rule_table import Indices, RuleTable, before_transpose, evaluate
from shardax.planning.rules import FirstOf, Key, Rule, Stack

_VALUE_STEPS = ("astype", "negate_log", "add")


def headers_of(model: Decoder) -> Checkpoint:
    """Returns a checkpoint of shapes that holds `model` in its family's usual form."""
    leaves, _ = flatten(model)
    return open_arrays(stored_shapes(model, leaves), None, model.origin.config)


def stored_shapes(model: Decoder, leaves: Iterable[Leaf]) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the dense tensors that would hold these `leaves` of `model`."""
    table = RuleTable(model.origin.family.rules(model.architecture, model.origin.form))
    tensors = {}
    for leaf in leaves:
        rule, indices = table.find(leaf.path) or (Key(leaf.path), {})
        for key, shape in shapes_under(rule, indices, leaf.shape, leaf.path):
            tensors[key] = jax.ShapeDtypeStruct(shape, leaf.dtype)
    return tensors


def shapes_under(rule: Rule, indices: Indices, shape: Shape, path: str) -> Iterator[tuple[str, Shape]]:
    """Lists the keys that `rule` reads, with the stored shapes from which it makes `shape`."""
    sizes = list(shape)
    for step, arguments in reversed(rule.steps):
        if step == "transpose" and (before := before_transpose(arguments, sizes)) is not None:
            sizes = before
        elif step == "split":
            shares, index, axis, _ = arguments
            if isinstance(shares, int):
                shares = (1,) * shares
            sizes[axis] = sizes[axis] * sum(shares) // shares[index]
        elif step not in _VALUE_STEPS:
            raise _unknown_shape_error(path, step)
    if isinstance(rule, Key):
        (key,) = evaluate(Key(rule.pattern), indices, lambda key: None, None).missing
        yield key, tuple(sizes)
    elif isinstance(rule, FirstOf):
        yield from shapes_under(rule.rules[0], indices, tuple(sizes), path)
    elif isinstance(rule, Stack):
        count = sizes.pop(rule.axis)
        for index in range(count):
            yield from shapes_under(rule.rule, {**indices, rule.over: str(index)}, tuple(sizes), path)
    else:
        raise _unknown_shape_error(path, type(rule).__name__.lower())


def _unknown_shape_error(path: str, step: str) -> ExportError:
    return ExportError(
        f"The rule of {path} uses {step}, so its stored shape does not follow from the config. "
        "Load the model from a checkpoint to export it, or keep it with sx.save."
    )
