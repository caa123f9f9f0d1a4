"""A view as a tensor under a key of its own, for code that needs one tensor where a file has pieces or strides."""

import copy

import numpy as np

from shardax.geometry.box import Box
from shardax.io.views.view import Tensor, View


class ViewTensor(Tensor):
    """A tensor whose values are read through another view."""

    __slots__ = ("source", "view")

    def __init__(self, key: str, view: View) -> None:
        super().__init__(key, view.shape, view.dtype)
        self.view = view
        self.source = view.tensors[0].source

    def read_box(self, box: Box) -> np.ndarray:
        from shardax.io.transfer.read_path import read_box  # headers can be read without importing JAX

        return read_box(self.view, box)


def as_tensor(key: str, view: View) -> Tensor:
    """Returns `view` as one tensor under `key`. A view that is a stored tensor stays one."""
    if not isinstance(view, Tensor) or view.tensors[0] is not view:
        return ViewTensor(key, view)
    if view.key != key:
        view = copy.copy(view)
        view.key = key
    return view
