"""What each result of a traced function depends on.

Inputs carry labels, and every operation passes its inputs' labels on. A mesh axis is a label too:
it marks a value that differs between the devices along that axis, until a collective evens it out.

`shard_map` can track that by itself, but its check rejects ordinary code such as a scan from zeros.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

Labels = frozenset[Hashable]

NO_LABELS: Labels = frozenset()

_EVENING = ("psum", "pmax", "pmin", "all_gather")
_SCATTERING = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map")


class Draw(NamedTuple):
    """The label of what depends on random numbers of `shape`, from a key with the labels `key`."""

    shape: tuple[int, ...]
    key: Labels


def dependencies(
    function: Callable[..., Any], arguments: Sequence[Any], labels: Sequence[Any], closed: Labels
) -> Any:
    """The tree that the jitted `function` returns, with the labels of each leaf in its place.

    `labels` is a prefix tree of `arguments`. What the function closes over has the labels `closed`.
    """
    traced = function.trace(*arguments)  # type: ignore[attr-defined]
    given = jax.tree.leaves(jax.tree.broadcast(tuple(labels), tuple(arguments)))
    jaxpr = _opened(traced.jaxpr)
    inputs = [closed] * (len(jaxpr.invars) - len(given)) + given
    return jax.tree.unflatten(traced.out_tree, _through(jaxpr, inputs, closed))


def _opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _through(jaxpr: Any, inputs: Sequence[Labels], closed: Labels = NO_LABELS) -> list[Labels]:
    jaxpr = _opened(jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Labels]:
        return [NO_LABELS if isinstance(atom, Literal) else known.get(atom, closed) for atom in atoms]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _results(equation: Any, inputs: list[Labels]) -> list[Labels]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _through(params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "scan":
        return _through_scan(equation, inputs)
    if name == "cond":
        branches = [_through(branch, inputs[1:]) for branch in params["branches"]]
        return [inputs[0].union(*results) for results in zip(*branches, strict=True)]
    if name == "optimization_barrier":
        return inputs
    merged = NO_LABELS.union(*inputs)
    if name == "while":
        for inner in map(_opened, (params["cond_jaxpr"], params["body_jaxpr"])):
            merged = merged.union(*_through(inner, [merged] * len(inner.invars)))
    elif name == "random_bits":
        sources = frozenset(label for label in merged if not isinstance(label, Draw))
        merged |= {Draw(equation.outvars[0].aval.shape, sources)}
    elif name.startswith(_SCATTERING):
        merged |= _named_axes(params)
    elif name.startswith(_EVENING) and params.get("axis_index_groups") is None:
        merged -= _named_axes(params)
    return [merged] * len(equation.outvars)


def _named_axes(params: dict[str, Any]) -> Labels:
    axes = params.get("axis_name", params.get("axes", ()))
    return frozenset(axes if isinstance(axes, (tuple, list)) else (axes,))


def _through_scan(equation: Any, inputs: list[Labels]) -> list[Labels]:
    body = _opened(equation.params["jaxpr"])

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # Inputs are constants, carries, then slices, and results are carries, then slices.
    carries = unsliced(equation.outvars, body.outvars)
    first = unsliced(equation.invars, body.invars) - carries
    while True:
        results = _through(body, inputs)
        widened = list(inputs)
        for index in range(carries):
            widened[first + index] |= results[index]
        if widened == inputs:
            return inputs[first : first + carries] + results[carries:]
        inputs = widened
