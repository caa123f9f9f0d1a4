"""A packed product to check a kernel with."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from shardax.aliases import Parsed, Tree
from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.mosaic.launcher import launch
from shardax.kernels.mosaic.limits import kernel_obstacle
from shardax.kernels.problems import Choice, Device, Problem, Tiles, device_of
from shardax.kernels.products import Product
from shardax.kernels.trust.cases import Case
from shardax.kernels.trust.samples import random_packed
from shardax.quant.formats import Format
from shardax.quant.local_weight import LocalWeight, local_weight
from shardax.quant.packed import PackedArray

_MOST_EXPERTS = 34  # so that a warp looks for its expert in two turns
_TILES_ACROSS = 4

_FormatAttributes = tuple[tuple[str, Parsed], ...]


@dataclasses.dataclass(frozen=True)
class ProductCase(Case):
    """A product by `kernel`, whose `shape` is its rows, inputs and outputs.

    Attributes:
        tiles: The fields of a GPU kernel's `Tiles`, or None for one of XLA's kernels.
        format: The attributes of the weight's format, as a user's class may not exist in another process.
        part_dtypes: The dtypes of the scales and the offsets, where they are floats.
        group_sizes: The rows of each expert, for a grouped product.
        weights: How many weights share the launch.
    """

    kernel: str
    tiles: tuple[int, ...] | None
    format: _FormatAttributes
    shape: tuple[int, int, int]
    dtype: str
    part_dtypes: tuple[str, str]
    result_dtype: str
    group_sizes: tuple[int, ...] = ()
    weights: int = 1

    @staticmethod
    def of(
        kernel: str,
        tiles: Tiles | None,
        format: Format,
        shape: tuple[int, int, int],
        dtype: DTypeLike = jnp.bfloat16,
        scale_dtype: DTypeLike = jnp.bfloat16,
        group_sizes: tuple[int, ...] = (),
    ) -> "ProductCase":
        """Returns the case for one weight, with a result in the dtype of the inputs."""
        sizes = dataclasses.astuple(tiles) if tiles else None
        inputs = np.dtype(dtype).name
        parts = np.dtype(scale_dtype).name
        attributes = _attributes(format, format.group_size)
        return ProductCase(kernel, sizes, attributes, shape, inputs, (parts, parts), inputs, group_sizes)

    @staticmethod
    def like(problem: Problem, kernel: str, tiles: Tiles) -> "ProductCase":
        """Returns a smaller problem that gets the same code: its edges are the same, and its stages wrap around."""
        assert problem.format is not None
        group_size = None if problem.group_size == problem.inputs else problem.group_size
        steps = tiles.stages + 2
        if kernel == "hopper":
            steps *= tiles.splits
        period = math.lcm(tiles.inputs, group_size or 1)
        inputs = _shortened(problem.inputs, period, steps * tiles.inputs)
        if group_size is not None and inputs == group_size:
            inputs = problem.inputs
        tiles_across = 1 if problem.experts else _TILES_ACROSS
        outputs = _shortened(problem.outputs, tiles.outputs, tiles_across * tiles.outputs)
        rows = problem.rows if problem.rows <= tiles.rows else 2 * tiles.rows + 3
        return ProductCase(
            kernel,
            dataclasses.astuple(tiles),
            _attributes(problem.format, group_size),
            (rows, inputs, outputs),
            problem.dtype.name,
            problem.part_dtypes,
            "float32" if problem.wide_result else problem.dtype.name,
            _uneven_sizes(rows, min(problem.experts, _MOST_EXPERTS)),
            weights=2 if problem.other_outputs else 1,
        )

    def __str__(self) -> str:
        words = [self.kernel, dict(self.format)["name"], f"{self.dtype} {'×'.join(map(str, self.shape))}"]
        if self.group_sizes:
            words.append(f"{len(self.group_sizes)} experts")
        if self.tiles:
            words.append(f"tiles {'×'.join(map(str, self.tiles))}")
        return ", ".join(words)

    @property
    def subject(self) -> str:
        return f"the {self.kernel} kernel"

    def choice(self, *, interpret: bool) -> Choice:
        """Returns the kernel as an `implementation`."""
        if self.tiles is None:
            return Choice("xla", self.kernel)
        return Choice("interpret" if interpret else "pallas", self.kernel, Tiles(*self.tiles))

    def obstacle(self, device: Device, *, interpret: bool) -> str | None:
        if not self.tiles:
            return None
        problem = Problem(*self.shape, np.dtype(self.dtype), device, _RebuiltFormat(self.format))
        return kernel_obstacle(self.kernel, problem, interpret=interpret)

    def operands(self) -> tuple[np.ndarray, list[PackedArray], np.ndarray | None]:
        rows, inputs, outputs = self.shape
        x = np.random.default_rng(rows).standard_normal((rows, inputs)).astype(self.dtype)
        shape: tuple[int, ...] = (inputs, outputs)
        group_sizes = None
        if self.group_sizes:
            shape = (len(self.group_sizes), *shape)
            group_sizes = np.array(self.group_sizes, np.int32)
        format = _RebuiltFormat(self.format)
        scale_dtype, offset_dtype = self.part_dtypes
        weights = [
            random_packed(shape, format, scale_dtype, offset_dtype=offset_dtype, seed=seed)
            for seed in range(self.weights)
        ]
        return x, weights, group_sizes

    def by_kernel(self, *operands: Tree, interpret: bool) -> Sequence[jax.Array]:
        x, weights, bounds = _local_operands(*operands)
        choice = self.choice(interpret=interpret)
        if self.tiles:
            return launch(choice, x, weights, bounds, dtype=np.dtype(self.result_dtype))
        on_cpu = device_of().platform == "cpu"
        product = Product(choice, on_cpu, transposed=False, dtype=np.dtype(self.result_dtype))
        return [product.forward(x, weight, bounds) for weight in weights]

    def by_xla(self, *operands: Tree) -> Sequence[jax.Array]:
        x, weights, bounds = _local_operands(*operands)
        product = Product(
            Choice("reference", "dense"), on_cpu=False, transposed=False, dtype=np.dtype(np.float32)
        )
        return [product.forward(x, weight, bounds) for weight in weights]


@dataclasses.dataclass(frozen=True)
class _RebuiltFormat(Format):
    """A format that is made again from the result of `_attributes`."""

    attributes: _FormatAttributes

    def __post_init__(self) -> None:
        for name, value in self.attributes:
            if name == "scale_levels":
                value = _parse_table(value)
            if name not in ("levels", "has_offsets"):  # these two are properties
                object.__setattr__(self, name, value)

    @property
    def levels(self) -> Sequence[float]:
        return _parse_table(dict(self.attributes)["levels"]) or ()

    @property
    def has_offsets(self) -> bool:
        return dict(self.attributes)["has_offsets"]


def _attributes(format: Format, group_size: int | None) -> _FormatAttributes:
    """Returns all that decides how `format` is decoded."""
    return (
        ("name", str(format)),
        ("bits", format.bits),
        ("group_size", group_size),
        ("has_offsets", format.has_offsets),
        ("offsets_are_zeros", format.offsets_are_zeros),
        ("levels", _table_text(format.levels)),
        ("scale_levels", _table_text(format.scale_levels)),
    )


def _table_text(table: Sequence[float] | None) -> str | None:
    """Returns a table of levels as text, in which NaN equals itself."""
    if table is None:
        return None
    return " ".join(str(float(level)) for level in table)


def _parse_table(table: str | None) -> tuple[float, ...] | None:
    return None if table is None else tuple(map(float, table.split()))


def _shortened(length: int, period: int, least: int) -> int:
    """Returns `length` less as many whole periods as leave it at least `least`."""
    return length - max(0, length - least) // period * period


def _uneven_sizes(rows: int, experts: int) -> tuple[int, ...]:
    """Returns group sizes with a large first group, a last group that is not empty, and many empty ones."""
    if not experts:
        return ()
    sizes = np.zeros(experts, int)
    sizes[0] = rows // 2
    sizes[-1] += 1
    np.add.at(sizes, np.random.default_rng(0).integers(0, experts, rows - sizes.sum()), 1)
    return tuple(sizes.tolist())


def _local_operands(
    x: jax.Array, weights: list[PackedArray], sizes: jax.Array | None
) -> tuple[jax.Array, list[LocalWeight], jax.Array | None]:
    local_weights = [local_weight(w) for w in weights]
    bounds = None if sizes is None else row_bounds(sizes, len(x))
    return x, local_weights, bounds
