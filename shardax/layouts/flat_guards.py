"""Keeping a stock NNX layer from computing with a flat buffer, as an embedding would with no error.

Every stock layer hands its weights to its `promote_dtype` first, so the check stands there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flax import nnx

from shardax.errors import LayoutError
from shardax.geometry.box import Shape
from shardax.layouts.flat_array import HOW_TO_CALL
from shardax.layouts.placement import Placement


@dataclass(frozen=True, repr=False)
class _Guard:
    """A `promote_dtype` that refuses flat buffers."""

    promote_dtype: Callable[..., Any]
    weights: tuple[tuple[str, int, Shape, Shape], ...]  # a name, `keep`, the logical shape and the buffer's

    def __call__(self, arrays: Any, /, **options: Any) -> Any:
        self.check(arrays)
        return self.promote_dtype(arrays, **options)

    def check(self, arrays: Any) -> None:
        shapes = {getattr(array, "shape", ()) for array in arrays}
        for name, keep, logical, buffer in self.weights:
            # A scan may have sliced kept axes off.
            is_whole, is_flat = (any(s[n:] in shapes for n in range(keep + 1)) for s in (logical, buffer))
            if is_flat and not is_whole:
                raise LayoutError(f"{name} is in flat shards, and not in its shape {logical}. {HOW_TO_CALL}")

    def __repr__(self) -> str:
        return repr(self.promote_dtype)


def refuse_flat(layer: Any, weight: Any) -> None:
    """The same check, for a layer that does not call its `promote_dtype`."""
    if isinstance(guard := getattr(layer, "promote_dtype", None), _Guard):
        guard.check([weight])


def guard_stock_layers(model: Any, placement_in: Callable[[Any], Placement | None]) -> None:
    """Guards each layer of `model` that has flat weights, and no other."""
    for _, layer in nnx.iter_graph(model, graph=True):
        promote_dtype = vars(layer).get("promote_dtype") if isinstance(layer, nnx.Module) else None
        if promote_dtype is None:
            continue
        if isinstance(promote_dtype, _Guard):
            promote_dtype = promote_dtype.promote_dtype
        weights = tuple(
            (f"{type(layer).__name__}.{name}", found.keep, found.shape, found.buffer_shape)
            for name, held in sorted(vars(layer).items())
            if (found := placement_in(held)) and found.shape[found.keep :]
        )
        layer.promote_dtype = _Guard(promote_dtype, weights) if weights else promote_dtype
