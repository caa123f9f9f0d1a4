"""The reader behind `View.load` and `np.asarray(view)`. It imports JAX only when it first reads."""

from typing import TYPE_CHECKING, Any

import numpy as np

from shardax.io.views.view import View

if TYPE_CHECKING:
    from shardax.layouts.kinds import Layout
    from shardax.layouts.targets import AnyMesh


class ViewReader:
    """See `shardax.io.views.view.Reader`."""

    def read(self, view: View) -> np.ndarray:
        from shardax.io.transfer.read_path import read_box

        return read_box(view)

    def load(self, view: View, layout: "Layout | None", mesh: "AnyMesh | None") -> Any:
        from shardax.io.transfer.loader import load_view

        return load_view(view, layout, mesh)
