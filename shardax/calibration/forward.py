"""A traced forward pass, with the matrices that it multiplies by in the order in which it reaches them."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
from flax import nnx

from shardax.aliases import Tree
from shardax.calibration.graph import Graph, TracedStep, Value
from shardax.calibration.products import Matrices, Rearrangement, TracedProduct, product_of, summed_axes
from shardax.errors import QuantizationError
from shardax.jaxpr.reader import Program
from shardax.layouts.ambient_mesh import ambient_mesh
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.tree_moves import auto_form
from shardax.layouts.trees import flatten
from shardax.models.decoder import Decoder
from shardax.nn.experts import Experts
from shardax.nn.matrices import Matrix
from shardax.quant.packed import PackedArray

Run: TypeAlias = Callable[[Tree, Tree], Tree]
"""Applies a model to a batch."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """Matrices that take the same inputs, as q, k and v do, and so are rounded together.

    Attributes:
        matrices: In the order in which the model reaches them.
        products: The products with the first of `matrices` whose inputs do not depend on it or on later stages.
    """

    matrices: list[Matrices]
    products: list[TracedProduct]

    @property
    def wanted(self) -> list[Value]:
        """The values from which its statistics are computed."""
        return [value for product in self.products for value in product.other_inputs]


class Forward:
    """Traces `run(model, batch)` as if on one device. The compiler partitions it over the devices that run it.

    The "chosen" leaves, here and in the rest of this package, are those that are to be quantized.

    Attributes:
        leaves: The model's leaves.
        graph: The steps of the pass.
        result_shapes: The shapes of what `run` returns.
        readings: How each chosen leaf is read as a matrix, by its index. A reading that was a guess is replaced by
            what the leaf's first product shows.
        products: The steps that multiply by whole matrices of chosen leaves.
    """

    def __init__(
        self, model: Tree, run: Run, batch: Tree, readings: Mapping[int, Matrix], devices: int = 1
    ) -> None:
        self.leaves, rebuild = flatten(model)
        shapes = [_shapes_of(leaf.value) for leaf in self.leaves]

        def apply(arrays: list[LeafValue], batch: Tree) -> Tree:
            values = [
                leaf.value if array is None else array
                for leaf, array in zip(self.leaves, arrays, strict=True)
            ]
            copy = for_inference(rebuild(values))
            return run(_with_plain_steps(copy, devices), batch)

        with _tracing_mesh(model):
            program, self.result_shapes = Program.trace(apply, shapes, jax.tree.map(_shapes_of, batch))
        self.graph = Graph(program, shapes, batch, readings)
        self.readings = dict(readings)
        self.products: dict[TracedStep, TracedProduct] = {}
        self._read_products()

    def stages(self) -> list[Stage]:
        """Returns the stages in order. Raises if a chosen weight is multiplied by, but no product of it can be read."""
        self._check_products_are_read()
        stages: list[Stage] = []
        for matrices, products in self._products_before_rounding().items():
            if stages and _inputs(stages[-1].products) == _inputs(products):
                stages[-1].matrices.append(matrices)
            else:
                stages.append(Stage([matrices], products))
        return stages

    def _check_products_are_read(self) -> None:
        read = {product.matrices.leaf for product in self.products.values()}
        paths = [self.leaves[index].path for index in sorted(self.graph.multiplied - read)]
        if paths:
            raise QuantizationError(
                f"Calibration cannot see the inputs of {len(paths)} weights, such as {paths[0]}. It follows a weight "
                "through casts, reshapes, indexing and `scan`, but not through arithmetic, `cond`, `while_loop` or "
                "`shard_map`. Map them to None, or first quantize them without calibration."
            )

    def _products_before_rounding(self) -> dict[Matrices, list[TracedProduct]]:
        """Returns, for all matrices in the order of first use, the products that depend on earlier matrices alone.

        A weight that is used again further on has other products, whose inputs are not known before it is rounded.
        """
        ranks: dict[Matrices, int] = {}
        products: dict[Matrices, list[TracedProduct]] = {}
        last_ranks: dict[Value, int] = {}  # the rank of the last matrices that a value depends on
        for step in self.graph.steps:
            last_rank = max((last_ranks.get(value, -1) for value in step.inputs), default=-1)
            if product := self.products.get(step):
                rank = ranks.setdefault(product.matrices, len(ranks))
                if last_rank < rank:
                    products.setdefault(product.matrices, []).append(product)
                last_rank = max(last_rank, rank)
            for value in step.outputs:
                last_ranks[value] = last_rank
        return products

    def _read_products(self) -> None:
        """Fills `products`, and settles the `readings` that were guesses."""
        seen: dict[int, list[Matrices]] = {}
        for step in self.graph.steps:
            if step.weight_side is None:
                continue
            leaf = step.weight_view.leaf
            shape = self.leaves[leaf].shape
            reading = self.readings[leaf]
            if reading.is_guess and leaf not in seen:
                axes = summed_axes(step, shape)
                if axes:
                    reading = reading.summed_over(shape, axes)
            product = product_of(step, reading, shape)
            earlier = seen.get(leaf, [])
            if product is None or any(_overlap_in_part(product.matrices, other) for other in earlier):
                continue
            seen[leaf] = [*earlier, product.matrices]
            self.readings[leaf] = reading
            self.products[step] = product


def _overlap_in_part(a: Matrices, b: Matrices) -> bool:
    return a != b and a.first < b.first + b.count and b.first < a.first + a.count


def _inputs(products: Sequence[TracedProduct]) -> list[tuple[list[Value], Rearrangement | None]]:
    return [(product.other_inputs, product.as_rows) for product in products]


def _shapes_of(value: LeafValue) -> LeafValue:
    """Returns a leaf's value as shapes on no mesh, or None for a Python number."""
    if isinstance(value, PackedArray):
        return value.with_parts({name: _shapes_of(part) for name, part in value.parts().items()}, None)
    if hasattr(value, "dtype"):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    return None


def for_inference(model: Tree) -> Tree:
    """Switches off the dropout of a fresh copy of a model, and returns it."""
    if isinstance(model, nnx.Module):
        model.eval()
    return model


def _with_plain_steps(model: Tree, devices: int) -> Tree:
    """Replaces the kernels in a fresh copy of a model by operations that calibration can follow, and returns it."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Experts):
            node.multiply = jax.lax.ragged_dot
        if isinstance(node, Decoder) and devices > 1:  # the compiler cannot partition a custom kernel
            node.attention = "blockwise"
    return model


def _tracing_mesh(model: Tree) -> contextlib.AbstractContextManager[object]:
    """Returns a context with the mesh to trace under.

    A user's code may name the axes of the mesh that is set, so it stays, with Auto axes. The built-in decoder is traced
    without a mesh, since it would start a `shard_map` on one.
    """
    mesh = ambient_mesh()
    if mesh is None:
        return contextlib.nullcontext()
    has_decoder = any(isinstance(node, Decoder) for _, node in nnx.iter_graph(model))
    return jax.set_mesh(None if has_decoder else auto_form(mesh))
