"""`quantize`: an array or a model, to nearest or with calibration."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from shardax.aliases import Tree
from shardax.api.packed_trees import quantize_to_nearest
from shardax.errors import ConfigError, QuantizationError
from shardax.io.transfer.progress import Progress
from shardax.layouts.ambient_mesh import without_mesh
from shardax.nn.selection import MixedFormats
from shardax.quant.packed import PackedArray
from shardax.quant.quantizer import quantize_array

if TYPE_CHECKING:
    from shardax.calibration.forward import Run
    from shardax.calibration.rows import Rows


def quantize(
    tree: Tree,
    formats: MixedFormats,
    *,
    calibration: "Rows | None" = None,
    run: "Run | None" = None,
    progress: Progress = None,
) -> Tree:
    """Returns a kernel `[..., in, out]` as a `PackedArray`, or a new tree with packed weights in the same layouts.

        model = sx.quantize(model, sx.IQ4(), calibration="book.txt")
        model = sx.quantize(model, {"lm_head": None, "*.gate": sx.Int8(), "*": sx.MXFP4()})
        w = sx.quantize(kernel, sx.Affine(bits=4, group_size=64))

    The model's code does not change, and ties are kept. A packed weight is frozen: it is no `nnx.Param`.

    Args:
        tree: An array, a pytree or an NNX module, sharded or not. Without calibration it may be abstract.
        formats: A format for the weight of every layer, or `{glob: format}` over the dotted paths of weights
            or their modules. The first match wins, and None leaves a weight dense. With calibration, an
            `sx.Mixed` may stand for a format.
        calibration: Inputs from which to correct the rounding errors, with rows along their first axis: an array,
            a tuple of arguments or a dict of keyword arguments. For a language model from `sx.load_pretrained`
            it may be the path of a text file, or "self" for text that the model writes. For a kernel it is
            `[rows, in]`. None rounds each weight to nearest.
        run: Applies the model to a batch of those rows, as Linen's `net.apply` does. By default the model is called.
        progress: How to show a calibration's progress: True for a bar, or a function of `(bytes_done, message)`.
            None shows the bar on a terminal.

    Raises:
        QuantizationError: If a weight holds NaN or an infinity, its groups do not divide its inputs, or
            a glob matches nothing.
    """
    is_array = isinstance(tree, np.ndarray | jax.Array | jax.ShapeDtypeStruct | PackedArray)
    if calibration is not None:
        from shardax.api.calibrated_trees import quantize_calibrated  # the models are slow to import

        if is_array and run is None:
            run = _product
        return quantize_calibrated(tree, formats, calibration, run, progress)
    if run is not None:
        raise QuantizationError("`run` applies the model to the rows of `calibration`, but there are none.")
    if not is_array:
        return quantize_to_nearest(tree, formats)
    with without_mesh():
        return quantize_array(tree, formats)  # type: ignore[arg-type]  # it refuses a table by name


def _product(kernel: jax.Array, rows: jax.Array) -> jax.Array:
    inputs = kernel.shape[-2]
    if not isinstance(rows, jax.Array) or rows.ndim < 2 or rows.shape[-1] != inputs:
        raise ConfigError(
            f"The calibration of a kernel {kernel.shape} is one array of its inputs, [rows, {inputs}], but a batch of "
            f"it has the shape {jax.tree.map(np.shape, rows)}."
        )
    return rows @ kernel
