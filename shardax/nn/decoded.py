"""Packed and adapted weights in modules whose code knows nothing of either. They are decoded as they are read."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shardax.errors import ConfigError
from shardax.layouts.composite import Frozen
from shardax.layouts.features import kernel_shape
from shardax.layouts.tree_moves import for_computing
from shardax.nn.adapter import LoRA
from shardax.nn.linen_boxes import Adapted
from shardax.quant.dense_values import dense_kernel_of, take_rows
from shardax.quant.packed import PackedArray

_OF_DENSE_ARRAYS = frozenset(("T", "mT", "astype", "reshape", "swapaxes", "take", "transpose"))


def _on_dense(operator: str) -> Callable[["Decoded", object], jax.Array]:
    """Returns the method that applies an operator to a Variable's dense values."""
    return lambda variable, other: getattr(variable._dense(), operator)(other)


class Decoded(Frozen):
    """The Variable of a packed weight. `get_value()` gives that, and `[...]` or any use as an array decodes it."""

    def _dense(self) -> jax.Array:
        value = self.get_value()
        return dense_kernel_of(value) if isinstance(value, PackedArray) else value

    def __getitem__(self, key: Any) -> jax.Array:
        table = self.get_value()
        ids = key[0] if isinstance(key, tuple) and len(key) == 1 else key
        are_ids = isinstance(ids, jax.Array | np.ndarray) and jnp.issubdtype(ids.dtype, jnp.integer)
        if are_ids and isinstance(table, PackedArray) and table.transposed and table.ndim == 2:
            return take_rows(for_computing(table), jnp.minimum(ids, table.shape[0] - 1))  # as indexing clamps
        return self._dense()[key]

    def __getattr__(self, name: str) -> Any:
        if name == "ndim":
            return len(self.shape)
        return getattr(self._dense(), name) if name in _OF_DENSE_ARRAYS else super().__getattr__(name)

    def __jax_array__(self) -> jax.Array:
        return self._dense()

    def __len__(self) -> int:
        return self.shape[0]

    __add__ = _on_dense("__add__")
    __radd__ = _on_dense("__radd__")
    __sub__ = _on_dense("__sub__")
    __rsub__ = _on_dense("__rsub__")
    __mul__ = _on_dense("__mul__")
    __rmul__ = _on_dense("__rmul__")
    __truediv__ = _on_dense("__truediv__")
    __matmul__ = _on_dense("__matmul__")
    __rmatmul__ = _on_dense("__rmatmul__")

    @property
    def value(self) -> jax.Array:
        return self._dense()

    @value.setter
    def value(self, value: object) -> None:
        self.set_value(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return kernel_shape(self.get_value())


class _WithAdapter(Decoded):
    """The Variable that a custom module gets for an adapted weight. Each read adds the adapter to the weight."""

    def get_value(self, **index: object) -> jax.Array:
        return for_computing(self.get_raw_value()).unbox()

    def set_value(self, value: object, **index: object) -> None:
        raise ConfigError(
            "This weight has an adapter. Set it in sx.nn.without_lora(model), or merge the adapter."
        )

    @property
    def dtype(self) -> np.dtype:
        return self.get_raw_value().base.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return kernel_shape(self.get_raw_value().base)


class ReadsAdapters(nnx.Module):
    """A mixin for a custom module, which adds each weight's adapter to it whenever the weight is read."""

    def __getattribute__(self, name: str) -> Any:
        held = super().__getattribute__(name)
        if not isinstance(held, nnx.Variable):
            return held
        adapter = vars(self).get(adapter_name(name))
        if not isinstance(adapter, LoRA):
            return held
        a = adapter.a.get_value()
        b = adapter.b.get_value()
        adapted = Adapted(held.get_value(), a, b, adapter.scale, dropout=0.0, attends=True)
        return _WithAdapter.from_metadata(adapted, held.get_metadata())


def adapter_name(weight: str) -> str:
    """Returns the attribute under which a custom module holds the adapter of its weight of this name."""
    return f"{weight}_lora"
