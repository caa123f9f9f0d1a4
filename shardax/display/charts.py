"""Bar charts of trees: memory on each device, and the error that quantizing made."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from shardax.display.figure import Figure, in_units, table
from shardax.display.quality_chart import bars_by_layer, by_kind
from shardax.display.svg import GREY, Canvas, colour
from shardax.errors import ConfigError, MissingSourceError, QuantizationError, ShardaxWarning
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import flatten
from shardax.planning.plans import Plan
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray
from shardax.sizing.state_bytes import KINDS, state_bytes

_KINDS = KINDS[:-1]
_BARS = 16


def memory(model: Any, optimizer: Any = None) -> Figure:
    """Returns the bytes on each device, by parameters, gradients, optimizer state and padding.

    `model` may be abstract, or a plan. Gradients are counted for what the optimizer updates, if there is one.
    What lies in host memory is listed apart. For activations, use `sx.sizing.fit`.
    """
    tree = model.abstract() if isinstance(model, Plan) else model
    if not flatten((tree, optimizer))[0]:
        raise ConfigError(
            f"Expected a model or a plan, but this {type(model).__name__} holds no arrays. "
            "For a checkpoint, pass what sx.plan or sx.models.plan gives."
        )
    if callable(getattr(optimizer, "init", None)) and not flatten(optimizer)[0]:
        warnings.warn(
            "An optax transformation holds no state, so none is counted. Pass its state or an nnx.Optimizer.",
            ShardaxWarning,
            stacklevel=2,
        )
    held = state_bytes(tree, optimizer)
    nbytes = held[:, :-1]
    on_host = int(held[:, -1].max())
    most = int(nbytes.sum(1).max())
    title = f"Memory on each of {len(nbytes):,} device(s): at most {in_units(most)}"
    title += f", and {in_units(on_host)} on its host" if on_host else ""
    canvas = Canvas(title)
    fills = [colour(0), colour(1), colour(2), GREY]
    for index, kind in enumerate(_KINDS):
        canvas.rect(80 + 115 * index, 26, 12, 12, fills[index])
        canvas.text(97 + 115 * index, 36, kind)
    scale = 520 / max(most, 1)
    shown = [*range(min(len(nbytes), _BARS) - 1), len(nbytes) - 1]
    for row, rank in enumerate(shown):
        x = 80.0
        y = 48 + 24 * row
        canvas.text(72, y + 14, f"device {rank}", anchor="end")
        for kind, fill, size in zip(_KINDS, fills, nbytes[rank], strict=True):
            if size * scale >= 0.5:
                canvas.rect(x, y, size * scale, 20, fill, in_units(size), f"{kind}: {size:,} bytes")
            x += size * scale
        canvas.text(x + 6, y + 14, in_units(nbytes[rank].sum()))
    text = table(title, ("device", *_KINDS), [(rank, *map(in_units, nbytes[rank])) for rank in shown]).text
    return canvas.figure(52 + 24 * len(shown), text)


def quantization_error(dense: Any, packed: Any) -> Figure:
    """For each packed weight, its root-mean-square error over the dense one's size; a bar for each layer.

    This computes with the weights, one pair at a time. Both trees must be on the same devices. It needs no
    data, and so cannot say what each error does to the outputs, as `sx.quality` does.
    """
    originals = {leaf.path: leaf.value for leaf in flatten(dense)[0]}
    errors: dict[str, float] = {}
    for leaf in flatten(packed)[0]:
        if isinstance(leaf.value, PackedArray):
            if leaf.path not in originals or isinstance(originals[leaf.path], PackedArray):
                raise MissingSourceError(f"The first tree has no dense {leaf.path} to compare with.")
            errors[leaf.path] = float(_relative_error(originals[leaf.path], leaf.value))
    if not errors:
        raise QuantizationError("The second tree holds no packed weight. Pass the dense tree first.")

    title = "Quantization error, relative to each weight's size"
    canvas = Canvas(title)
    rows: list[tuple[str, ...]] = []
    for name, own in by_kind(errors).items():
        span = f"{min(own.values()):.1%}" + (f" to {max(own.values()):.1%}" if len(own) > 1 else "")
        tips = [f"{path}: {error:.2%}" for path, error in own.items()]
        heights = [error / max(*errors.values(), 1e-12) for error in own.values()]
        bars_by_layer(canvas, 26 + 34 * len(rows), colour(len(rows)), name, heights, tips, span)
        rows.append((name, span, max(own, key=own.__getitem__) if len(own) > 1 else ""))
    return canvas.figure(30 + 34 * len(rows), table(title, ("weight", "error", "largest in"), rows).text)


@jax.jit
def _relative_error(dense: Any, packed: PackedArray) -> jax.Array:
    values = gathered(dense).astype(jnp.float32).reshape(packed.shape)
    squares = jnp.square(dequantize(gathered(packed), jnp.float32) - values).sum()
    return jnp.sqrt(squares / jnp.maximum(jnp.square(values).sum(), jnp.finfo(jnp.float32).tiny))
