"""The metadata in which an NNX Variable notes that its ordinary array is in a flat layout."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from shardax.layouts.composite import Composite, Frozen
from shardax.layouts.flat_array import FlatArray, LeafValue
from shardax.layouts.placement import Placement

PLACEMENT = "placement"
"""The metadata key under which a Variable notes the `Placement` of an ordinary array in a flat layout."""

# Flax applies these annotations to any Variable made from the metadata, such as a moment. They
# describe another layout, so they wait under other names while the value is flat.
_SUSPENDED = {"out_sharding": "logical_out_sharding", "optimizer_sharding": "logical_optimizer_sharding"}
_RESUMED = {suspended: name for name, suspended in _SUSPENDED.items()}


def with_noted_placement(value: LeafValue, metadata: Mapping[str, Any]) -> LeafValue:
    """Returns a Variable's value, as a `FlatArray` if its metadata notes a placement that still holds."""
    if PLACEMENT in metadata and _still_lies_in(value, metadata[PLACEMENT]):
        return FlatArray(value, metadata[PLACEMENT])
    return value


def variable_like(variable: nnx.Variable, value: LeafValue) -> nnx.Variable:
    """Returns a new Variable of the same kind that holds `value`, and notes its placement if it is flat."""
    metadata = variable.get_metadata()
    metadata.pop(PLACEMENT, None)
    renamed = _SUSPENDED if isinstance(value, FlatArray) else _RESUMED
    metadata = {renamed.get(name, name): entry for name, entry in metadata.items()}
    if isinstance(value, FlatArray) and not value.placement.is_padded:
        metadata[PLACEMENT] = value.placement.in_memory(host=False)
        value = value.buffer
    elif isinstance(value, FlatArray):
        value = copy.copy(value)  # a Variable assigns to its node in place
    if isinstance(value, Composite) and isinstance(variable, nnx.Param):
        return Frozen.from_metadata(value, metadata)
    return type(variable).from_metadata(value, metadata)


def _still_lies_in(array: object, placement: Placement) -> bool:
    """Returns whether a Variable's note describes its array, which stock code may have reshaped or moved since."""
    if not isinstance(array, (jax.Array, jax.ShapeDtypeStruct, np.ndarray)):
        return False
    flattened = placement.shape[placement.keep :]
    if array.shape[array.ndim - len(flattened) :] != flattened:
        return False
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        return dict(mesh.shape) == placement.mesh_shape and not mesh.manual_axes
    return not isinstance(array, jax.Array) or getattr(array.sharding, "mesh", None) == placement.mesh
