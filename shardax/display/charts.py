"""Bar charts of trees: memory on each device, and the error that quantizing made."""

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.display.figure import Figure, in_units, table
from shardax.display.quality_chart import bars_by_layer, by_kind
from shardax.display.svg import GREY, Canvas, colour
from shardax.errors import ConfigError, MissingSourceError, QuantizationError
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import flatten
from shardax.planning.plans import Plan
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray
from shardax.sizing.state_bytes import KINDS, state_bytes

_DEVICE_KINDS = KINDS[:-1]  # the last kind is what lies on the host
_BARS = 16


def memory(model: Tree | Plan, optimizer: Tree = None) -> Figure:
    """Draws the bytes on each device, by parameters, gradients, optimizer state and padding.

    What lies in host memory is listed separately. For activations, use `sx.sizing.fit`.

    Args:
        model: A model, real or abstract, or a plan.
        optimizer: An `nnx.Optimizer` or an Optax state. Gradients are counted for the parameters that it updates.
    """
    tree = model.abstract() if isinstance(model, Plan) else model
    if not flatten((tree, optimizer))[0]:
        raise ConfigError(
            f"Expected a model or a plan, but this {type(model).__name__} holds no arrays. "
            "For a checkpoint, pass what sx.plan or sx.models.plan gives."
        )
    if callable(getattr(optimizer, "init", None)) and not flatten(optimizer)[0]:
        raise ConfigError(
            "`optimizer` is an Optax transformation, which holds no state to count. Pass the state that its `init` "
            "returns, or an nnx.Optimizer."
        )
    held = state_bytes(tree, optimizer)
    nbytes = held[:, :-1]
    on_host = int(held[:, -1].max())
    most = int(nbytes.sum(1).max())
    title = f"Memory on each of {len(nbytes):,} device(s): at most {in_units(most)}"
    if on_host:
        title += f", and {in_units(on_host)} on its host"
    canvas = Canvas(title)
    fills = [colour(0), colour(1), colour(2), GREY]
    for index, kind in enumerate(_DEVICE_KINDS):
        canvas.rect(80 + 115 * index, 26, 12, 12, fills[index])
        canvas.text(97 + 115 * index, 36, kind)
    scale = 520 / max(most, 1)
    shown = [*range(min(len(nbytes), _BARS) - 1), len(nbytes) - 1]  # the first devices, and the last
    for row, rank in enumerate(shown):
        x = 80.0
        y = 48 + 24 * row
        canvas.text(72, y + 14, f"device {rank}", anchor="end")
        for kind, fill, size in zip(_DEVICE_KINDS, fills, nbytes[rank], strict=True):
            if size * scale >= 0.5:
                canvas.rect(x, y, size * scale, 20, fill, in_units(size), f"{kind}: {size:,} bytes")
            x += size * scale
        canvas.text(x + 6, y + 14, in_units(nbytes[rank].sum()))
    rows = [(rank, *map(in_units, nbytes[rank])) for rank in shown]
    text = table(title, ("device", *_DEVICE_KINDS), rows).text
    return canvas.figure(52 + 24 * len(shown), text)


def quantization_error(dense: Tree, packed: Tree) -> Figure:
    """Draws each packed weight's root-mean-square error relative to the dense weight, with a bar for each layer.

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
    largest = max(*errors.values(), 1e-12)
    for index, (name, own) in enumerate(by_kind(errors).items()):
        span = f"{min(own.values()):.1%}"
        worst = ""
        if len(own) > 1:
            span += f" to {max(own.values()):.1%}"
            worst = max(own, key=own.__getitem__)
        tips = [f"{path}: {error:.2%}" for path, error in own.items()]
        heights = [error / largest for error in own.values()]
        bars_by_layer(canvas, 26 + 34 * index, colour(index), name, heights, tips, span)
        rows.append((name, span, worst))
    text = table(title, ("weight", "error", "largest in"), rows).text
    return canvas.figure(30 + 34 * len(rows), text)


@jax.jit
def _relative_error(dense: jax.Array | FlatArray, packed: PackedArray) -> jax.Array:
    values = gathered(dense).astype(jnp.float32).reshape(packed.shape)
    squares = jnp.square(dequantize(gathered(packed), jnp.float32) - values).sum()
    return jnp.sqrt(squares / jnp.maximum(jnp.square(values).sum(), jnp.finfo(jnp.float32).tiny))
