"""A packed product to check a kernel with."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.mosaic.launcher import launch
from shardax.kernels.mosaic.limits import obstacle
from shardax.kernels.problems import Choice, Device, Problem, Tiles, device_of
from shardax.kernels.products import Product
from shardax.kernels.trust.cases import Case
from shardax.kernels.trust.samples import random_packed
from shardax.quant.formats import Format
from shardax.quant.local_weight import LocalWeight, local_weight
from shardax.quant.packed import PackedArray

_MOST_EXPERTS = 34  # so that a warp looks for its expert in two turns
_TILES_ACROSS = 4


@dataclasses.dataclass(frozen=True)
class ProductCase(Case):
    """`shape`, which is rows, inputs and outputs, by `kernel`. Without `tiles` that is one of XLA's.

    Attributes:
        format: The attributes of the weight's format, as a user's class may not exist in another process.
        part_dtypes: Of the scales and the offsets, where they are floats.
        group_sizes: The rows of each expert, for a grouped product.
        weights: How many weights share the launch.
    """

    kernel: str
    tiles: tuple[int, ...] | None
    format: tuple[tuple[str, Any], ...]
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
        steps = (tiles.stages + 2) * (tiles.splits if kernel == "hopper" else 1)
        inputs = _shortened(problem.inputs, math.lcm(tiles.inputs, group_size or 1), steps * tiles.inputs)
        if group_size is not None and inputs == group_size:
            inputs = problem.inputs
        outputs = _shortened(
            problem.outputs, tiles.outputs, tiles.outputs * (1 if problem.experts else _TILES_ACROSS)
        )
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
        problem = Problem(*self.shape, np.dtype(self.dtype), device, _Described(self.format))
        return obstacle(self.kernel, problem, interpret=interpret) if self.tiles else None

    def operands(self) -> tuple[np.ndarray, list[PackedArray], np.ndarray | None]:
        rows, inputs, outputs = self.shape
        x = np.random.default_rng(rows).standard_normal((rows, inputs)).astype(self.dtype)
        shape = (len(self.group_sizes), inputs, outputs) if self.group_sizes else (inputs, outputs)
        weights = [
            random_packed(
                shape,
                _Described(self.format),
                self.part_dtypes[0],
                offset_dtype=self.part_dtypes[1],
                seed=seed,
            )
            for seed in range(self.weights)
        ]
        return x, weights, np.array(self.group_sizes, np.int32) if self.group_sizes else None

    def by_kernel(self, *operands: Any, interpret: bool) -> Sequence[jax.Array]:
        x, weights, bounds = _local(*operands)
        choice = self.choice(interpret=interpret)
        if self.tiles:
            return launch(choice, x, weights, bounds, dtype=np.dtype(self.result_dtype))
        product = Product(choice, device_of().platform == "cpu", False, np.dtype(self.result_dtype))
        return [product.forward(x, weight, bounds) for weight in weights]

    def by_xla(self, *operands: Any) -> Sequence[jax.Array]:
        x, weights, bounds = _local(*operands)
        product = Product(Choice("reference", "dense"), False, False, np.dtype(np.float32))
        return [product.forward(x, weight, bounds) for weight in weights]


@dataclasses.dataclass(frozen=True)
class _Described(Format):
    """A format that has these attributes."""

    attributes: tuple[tuple[str, Any], ...]

    def __post_init__(self) -> None:
        for name, value in self.attributes:
            if name not in ("levels", "has_offsets"):
                object.__setattr__(self, name, _numbers(value) if name == "scale_levels" else value)

    @property
    def levels(self) -> Sequence[float]:
        return _numbers(dict(self.attributes)["levels"]) or ()

    @property
    def has_offsets(self) -> bool:
        return dict(self.attributes)["has_offsets"]


def _attributes(format: Format, group_size: int | None) -> tuple[tuple[str, Any], ...]:
    """Returns what decides how `format` decodes. Tables are text, in which NaN equals itself."""
    tables = {"levels": format.levels, "scale_levels": format.scale_levels}
    return (
        ("name", str(format)),
        ("bits", format.bits),
        ("group_size", group_size),
        ("has_offsets", format.has_offsets),
        ("offsets_are_zeros", format.offsets_are_zeros),
        *(
            (name, None if table is None else " ".join(str(float(n)) for n in table))
            for name, table in tables.items()
        ),
    )


def _numbers(table: str | None) -> tuple[float, ...] | None:
    return None if table is None else tuple(map(float, table.split()))


def _shortened(length: int, period: int, least: int) -> int:
    """Returns `length` less as many whole periods as leave it at least `least`."""
    return length - max(0, length - least) // period * period


def _uneven_sizes(rows: int, experts: int) -> tuple[int, ...]:
    """Returns group sizes of which the first is large, the last is not empty, and many are."""
    if not experts:
        return ()
    sizes = np.zeros(experts, int)
    sizes[0] = rows // 2
    sizes[-1] += 1
    np.add.at(sizes, np.random.default_rng(0).integers(0, experts, rows - sizes.sum()), 1)
    return tuple(sizes.tolist())


def _local(
    x: jax.Array, weights: list[PackedArray], sizes: jax.Array | None
) -> tuple[jax.Array, list[LocalWeight], jax.Array | None]:
    return x, [local_weight(w) for w in weights], None if sizes is None else row_bounds(sizes, len(x))
