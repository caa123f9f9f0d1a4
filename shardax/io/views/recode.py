"""Views whose values are computed block by block, such as repacked or freshly quantized words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from shardax.geometry.box import Box, Shape, box_of_cells, cells_touched
from shardax.io.views.view import View

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Recoding:
    """A computation on `base`, cell by cell: each of its cells gives one cell of every output.

    Attributes:
        base: The view that is read.
        cell: The shape of its cells. The last cell on an axis may be short.
        decode: Takes the values in a box of whole cells of `base`, and that box. Returns each output's values.
        encode: The exact inverse, or None if there is none.
        exact: Whether `decode` rounds nothing, although it has no inverse.
    """

    base: View
    cell: Shape
    decode: Callable[[np.ndarray, Box], Arrays]
    encode: Callable[[Arrays, Box], np.ndarray] | None
    exact: bool = False

    @property
    def grid(self) -> Shape:
        """The number of cells on each axis."""
        return tuple(-(-size // step) for size, step in zip(self.base.shape, self.cell, strict=True))

    def box_of(self, cells: Box) -> Box:
        """Returns the elements of `base` in a box of cells."""
        return box_of_cells(cells, self.cell, self.base.shape)


class Recoded(View):
    """One output of a recoding."""

    __slots__ = ("cell", "name", "recoding")

    def __init__(self, recoding: Recoding, name: str, shape: Shape, dtype: DTypeLike, cell: Shape) -> None:
        self.recoding = recoding
        self.name = name
        self.cell = cell
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @property
    def lossy(self) -> bool:
        rounds = self.recoding.encode is None and not self.recoding.exact
        return rounds or self.recoding.base.lossy

    def cells_of(self, box: Box) -> Box:
        """Returns the cells that a box of this output touches."""
        return cells_touched(box, self.cell)

    def box_of(self, cells: Box) -> Box:
        """Returns the elements of this output in a box of cells."""
        return box_of_cells(cells, self.cell, self.shape)

    def _bases(self) -> Sequence[View]:
        return (self.recoding.base,)


def recoded(
    base: View,
    cell: Shape,
    new_cell: Shape,
    dtype: DTypeLike,
    decode: Callable[[np.ndarray, Box], np.ndarray],
    encode: Callable[[np.ndarray, Box], np.ndarray],
    sizes: Shape | None = None,
) -> View:
    """Returns `base` with each `cell` of its last axes turned into a `new_cell`, and back without loss.

    `sizes` gives the new last axes where their last cell is short. `decode` may return that cell whole.
    """
    ones = (1,) * (base.ndim - len(cell))
    recoding = Recoding(
        base, ones + cell, lambda x, box: {"": decode(x, box)}, lambda outputs, box: encode(outputs[""], box)
    )
    shape = tuple(count * step for count, step in zip(recoding.grid, ones + new_cell, strict=True))
    if sizes is not None:
        shape = shape[: len(ones)] + sizes
    return Recoded(recoding, "", shape, dtype, ones + new_cell)
