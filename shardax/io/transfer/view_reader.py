"""The reader behind `View.load` and `np.asarray(view)`. It imports JAX only when it first reads."""

from typing import TYPE_CHECKING

import numpy as np

from shardax.io.views.view import Loaded, View

if TYPE_CHECKING:
    from shardax.layouts.kinds import Layout
    from shardax.layouts.targets import AnyMesh


class ViewReader:
    """Implements `shardax.io.views.view.Reader`."""

    def read(self, view: View) -> np.ndarray:
        from shardax.io.transfer.read_path import read_box

        return read_box(view)

    def load(self, view: View, layout: "Layout | None", mesh: "AnyMesh | None") -> Loaded:
        from shardax.io.transfer.loader import load_view

        return load_view(view, layout, mesh)
