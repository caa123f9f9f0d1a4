"""`Subject`: a dense model that is calibrated or scored, with its rows and the devices that run it."""

import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.calibration.devices import Devices
from shardax.calibration.forward import Forward, Run
from shardax.calibration.rows import batches_of
from shardax.errors import ConfigError
from shardax.layouts.flat_array import LeafValue
from shardax.layouts.tree_moves import auto_form, for_computing
from shardax.models.auto_meshes import mesh_of, on_auto_mesh
from shardax.nn.matrices import Matrix
from shardax.quant.packed import PackedArray


class Subject:
    """Traces `run(model, batch)` for batches of the host arrays `rows`.

    Args:
        model: The dense model. It may hold only shapes if `read` is given.
        rows: The result of `host_rows`.
        run: Applies the model to a batch. With None, the model is called.
        readings: How each leaf that is to be quantized is read as a matrix, by its index.
        read: Gives the value of a leaf by its index, for a model that is never held whole.
        devices: Where to compute. By default these are the devices that the model is on.

    Attributes:
        forward: The traced pass.
        batches: The arrays of each batch, on the devices.
        gives_logits: Whether the batches are tokens, so that the result is taken for logits.
    """

    def __init__(
        self,
        model: Tree,
        rows: Tree,
        run: Run | None,
        readings: Mapping[int, Matrix],
        read: Callable[[int], LeafValue] | None = None,
        devices: Devices | None = None,
    ) -> None:
        if devices is None:
            mesh = mesh_of(model)
            devices = Devices(None if mesh is None else auto_form(mesh))
        self.devices = devices
        batches = batches_of(rows, self.devices)
        self.forward = Forward(model, run or call, batches[0], readings, self.devices.count)
        self.batches = [jax.tree.leaves(batch) for batch in batches]
        self.gives_logits = any(jnp.issubdtype(array.dtype, jnp.integer) for array in self.batches[0])
        self.read = read or (lambda index: self.forward.leaves[index].value)

    def load(self, index: int) -> LeafValue:
        """Returns the value of a leaf, ready to compute with."""
        return ready(self.read(index))


def call(model: Tree, batch: Tree) -> Tree:
    """Calls `model` on a batch. A tuple is its arguments, and a dict its keyword arguments."""
    if not callable(model):
        raise ConfigError(
            f"A {type(model).__name__} cannot be called on the rows. Pass `run=`, a function of it and a batch."
        )
    args: tuple[Tree, ...] = ()
    kwargs: Mapping[str, Tree] = {}
    if isinstance(batch, Mapping):
        kwargs = batch
    else:
        args = batch if isinstance(batch, tuple) else (batch,)
    try:
        return model(*args, **kwargs)
    except TypeError:
        _check_arguments(model, args, kwargs)
        raise


def _check_arguments(model: Callable[..., Tree], args: tuple[Tree, ...], kwargs: Mapping[str, Tree]) -> None:
    try:
        inspect.signature(model).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(
            f"The rows are not the arguments of {type(model).__name__}: {error}. Give its arguments as a tuple or its "
            "keyword arguments as a dict, or pass `run=`, a function of the model and a batch."
        ) from error


def ready(value: LeafValue) -> LeafValue:
    """Returns a leaf's value in its logical shape and in device memory, with its sharding left to the compiler."""
    value = on_auto_mesh(for_computing(value))[0]
    if isinstance(value, PackedArray):
        return value.with_parts(value.parts(), None)
    return value
