"""The records of what is the same on all ranks: step counts, hyperparameters, PRNG keys and statistics."""

from typing import Any

import jax
import numpy as np

from shardax.dtypes import checked_cast
from shardax.errors import LayoutError
from shardax.io.formats.records.record import Record
from shardax.layouts.flat_array import FlatArray, LeafValue, as_flat, is_key_dtype
from shardax.layouts.trees import Leaf


def is_replicated(leaf: Leaf) -> bool:
    """Returns whether the leaf follows no parameter into its layout, so that each rank's record holds all of it."""
    if isinstance(as_flat(leaf.value), FlatArray):
        return False
    is_hyperparameter = leaf.role == "moment" and not leaf.shape and leaf.keys[-2:-1] == ("hyperparams",)
    return leaf.role == "state" or is_hyperparameter


def fields_of(leaf: Leaf) -> dict[str, Any]:
    """Returns the fields that all records of such a leaf share."""
    value = leaf.value if hasattr(leaf.value, "dtype") else np.asarray(leaf.value)
    if is_key_dtype(leaf.dtype):
        value = jax.eval_shape(jax.random.key_data, value)
    identity = {"path": leaf.path, "aliases": leaf.aliases, "shape": tuple(value.shape)}
    return {**identity, "dtype": value.dtype, "trainable": False, "replicated": True}


def expected_of(record: Record, leaf: Leaf) -> dict[str, Any]:
    """Returns the fields that the leaf's record must have."""
    fields = fields_of(leaf)
    # A step count starts as a Python number, and is an array once it has been through `jit`.
    if not hasattr(leaf.value, "dtype") or (record.dtype.itemsize == 8 and not record.shape):
        del fields["dtype"]
    return fields


def values_of(leaf: Leaf) -> np.ndarray:
    """Returns a flat copy of the leaf on the host. That of a PRNG key is its data."""
    value = leaf.value
    if isinstance(value, jax.ShapeDtypeStruct) or not _is_whole_here(value):
        raise LayoutError(
            f"{leaf.path} must be a real array that this process holds whole, to have a record."
        )
    with jax.set_mesh(None):
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            value = value.addressable_data(0)
        return np.array(jax.random.key_data(value) if is_key_dtype(leaf.dtype) else value).reshape(-1)


def value_from(record: Record, leaf: Leaf) -> LeafValue:
    """Returns the record's values with the type and the layout that the leaf has."""
    like = leaf.value
    values = record.to(None).values.reshape(record.shape).copy()
    if not hasattr(like, "dtype"):
        return type(like)(values.item())
    if not is_key_dtype(like.dtype):
        values = checked_cast(values, like.dtype, leaf.path)
    if not isinstance(like, jax.Array):
        return values if isinstance(like, np.ndarray) else values[()]
    with jax.set_mesh(None):
        array: jax.Array
        if like.committed:
            array = jax.make_array_from_callback(values.shape, like.sharding, values.__getitem__)
        else:
            array = jax.numpy.asarray(values)
        return jax.random.wrap_key_data(array, dtype=leaf.value.dtype) if is_key_dtype(leaf.dtype) else array


def _is_whole_here(value: object) -> bool:
    return not isinstance(value, jax.Array) or value.is_fully_addressable or value.is_fully_replicated
