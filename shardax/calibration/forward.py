"""A traced forward pass, with the matrices that it multiplies by in the order in which it reaches them."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax import nnx

from shardax.aliases import Tree
from shardax.calibration.graph import Graph, TracedStep, Value
from shardax.calibration.products import Matrices, TracedProduct, product_of, summed_axes
from shardax.errors import QuantizationError
from shardax.jaxpr.reader import Program
from shardax.layouts.ambient_mesh import ambient_mesh
from shardax.layouts.tree_moves import auto_form
from shardax.layouts.trees import flatten
from shardax.models.decoder import Decoder
from shardax.nn.experts import Experts
from shardax.nn.matrices import Matrix
from shardax.quant.packed import PackedArray

Run: TypeAlias = Callable[[Any, Any], Any]
"""Applies a model to a batch."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """Matrices that take the same inputs, as q, k and v do, and so are rounded together.

    `products` are those of the first that can be watched before it is rounded.
    """

    matrices: list[Matrices]
    products: list[TracedProduct]

    @property
    def wanted(self) -> list[Value]:
        """The values that its statistics are made of."""
        return [value for product in self.products for value in product.others]


class Forward:
    """The pass of `run(model, batch)` as if on one device. The devices that run it share the work out.

    Attributes:
        leaves: The model's.
        graph: Its steps.
        readings: How each chosen leaf is read as a matrix, by its index. A guess has given way to what was seen.
        products: The steps that multiply by whole matrices of those.
    """

    def __init__(
        self, model: Tree, run: Run, batch: Tree, readings: Mapping[int, Matrix], devices: int = 1
    ) -> None:
        self.leaves, rebuild = flatten(model)
        shapes = [_shapes_of(leaf.value) for leaf in self.leaves]

        def apply(arrays: list[Any], batch: Tree) -> Tree:
            values = [
                leaf.value if array is None else array
                for leaf, array in zip(self.leaves, arrays, strict=True)
            ]
            return run(_with_plain_steps(for_inference(rebuild(values)), devices), batch)

        with _tracing_mesh(model):
            program, self.result_shapes = Program.trace(apply, shapes, jax.tree.map(_shapes_of, batch))
        self.graph = Graph(program, shapes, batch, readings)
        self.readings = dict(readings)
        self.products: dict[TracedStep, TracedProduct] = {}
        self._read_products()

    def stages(self) -> list[Stage]:
        """Returns the stages in order. Raises if a chosen weight is multiplied by, but no product of it can be read."""
        watched = {product.matrices.leaf for product in self.products.values()}
        if hidden := [self.leaves[index].path for index in sorted(self.graph.hidden - watched)]:
            raise QuantizationError(
                f"Calibration cannot see the inputs of {len(hidden)} weights, such as {hidden[0]}. It follows a weight "
                "through casts, reshapes, indexing and `scan`, but not through arithmetic, `cond`, `while_loop` or "
                "`shard_map`. Map them to None, or first quantize them without calibration."
            )
        ranks: dict[Matrices, int] = {}
        early: dict[Matrices, list[TracedProduct]] = {}
        latest: dict[Value, int] = {}  # the rank of the last matrices that a value depends on
        for step in self.graph.steps:
            depth = max((latest.get(value, -1) for value in step.inputs), default=-1)
            if product := self.products.get(step):
                rank = ranks.setdefault(product.matrices, len(ranks))
                if depth < rank:
                    early.setdefault(product.matrices, []).append(product)
                depth = max(depth, rank)
            latest.update(dict.fromkeys(step.outputs, depth))

        stages: list[Stage] = []
        for matrices, products in early.items():
            if stages and _inputs(stages[-1].products) == _inputs(products):
                stages[-1].matrices.append(matrices)
            else:
                stages.append(Stage([matrices], products))
        return stages

    def _read_products(self) -> None:
        taken: dict[int, list[Matrices]] = {}
        for step in self.graph.steps:
            view = None if step.weight_side is None else step.inputs[step.weight_side].view
            if view is None:
                continue
            shape = self.leaves[view.leaf].shape
            reading = self.readings[view.leaf]
            if reading.is_guess and view.leaf not in taken and (axes := summed_axes(step, shape)):
                reading = reading.summed_over(shape, axes)
            product = product_of(step, reading, shape)
            earlier = taken.get(view.leaf, [])
            if product is None or any(_overlap(product.matrices, other) for other in earlier):
                continue
            taken[view.leaf] = [*earlier, product.matrices]
            self.readings[view.leaf] = reading
            self.products[step] = product


def _overlap(a: Matrices, b: Matrices) -> bool:
    return a != b and a.first < b.first + b.count and b.first < a.first + a.count


def _inputs(products: Sequence[TracedProduct]) -> list[Any]:
    return [(product.others, product.as_rows) for product in products]


def _shapes_of(value: Any) -> Any:
    """Returns a leaf's value as shapes on no mesh, or None for a Python number."""
    if isinstance(value, PackedArray):
        return value.with_parts({name: _shapes_of(part) for name, part in value.parts().items()}, None)
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "dtype") else None


def for_inference(model: Tree) -> Tree:
    """Switches off the dropout of a fresh copy of a model, and returns it."""
    if isinstance(model, nnx.Module):
        model.eval()
    return model


def _with_plain_steps(model: Tree, devices: int) -> Tree:
    """Gives the experts of a fresh copy of a model a product that is one step, and returns it."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Experts):
            node.multiply = jax.lax.ragged_dot
        if isinstance(node, Decoder) and devices > 1:  # the compiler cannot share out a kernel for one device
            node.attention = "blockwise"
    return model


def _tracing_mesh(model: Tree) -> contextlib.AbstractContextManager[Any]:
    """A user's code may name the axes of the mesh that is set. The decoder would start a `shard_map` on it."""
    mesh = ambient_mesh()
    if mesh is None:
        return contextlib.nullcontext()
    has_decoder = any(isinstance(node, Decoder) for _, node in nnx.iter_graph(model))
    return jax.set_mesh(None if has_decoder else auto_form(mesh))
