"""An Orbax checkpoint as lazy views, for rules and exports."""

import numpy as np
import tensorstore as ts

from shardax.geometry.box import Box
from shardax.io.files.file import Meter
from shardax.io.formats.leaf_info import DescribedCheckpoint, joined
from shardax.io.formats.orbax.contents import PathLike, damage_reported, open_folder
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.packed_view import PackedView
from shardax.io.views.tensors import Tensor
from shardax.io.views.view import View
from shardax.layouts.targets import WHOLE


class _StoredTensor(Tensor):
    __slots__ = ("meter", "store", "subject")

    def __init__(self, key: str, store: ts.TensorStore, meter: Meter, where: object) -> None:
        super().__init__(key, store.shape, store.dtype.numpy_dtype)
        self.store, self.meter, self.subject = store, meter, f"{key} in {where}"

    def read_box(self, box: Box) -> np.ndarray:
        self.meter.add(box.size * self.dtype.itemsize)
        with damage_reported(self.subject):
            return self.store[box.slices].read().result()


def open_orbax(path: PathLike) -> Checkpoint:
    """One view for each array and number, under its canonical path. A PRNG key is its uint32 data."""
    folder, meter = open_folder(path), Meter()
    views: dict[str, View] = {}
    for key in folder.names:
        description = folder.descriptions[key]
        stores = folder.parts(description)
        parts = {
            name: _StoredTensor(joined(key, name), store, meter, folder.path)
            for name, store in stores.items()
        }
        if description.packing is None:
            views[key] = parts[WHOLE]
        else:
            views[key] = PackedView.of(parts, folder.abstract_packed(description, description.dtype))
    checkpoint = DescribedCheckpoint(views, name=str(folder.path), meters=[meter])
    checkpoint.descriptions, checkpoint.strings = {} if folder.stock else folder.descriptions, folder.strings
    return checkpoint
