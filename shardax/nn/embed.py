"""An embedding whose table may be packed, and may carry a low-rank adapter."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from shardax.errors import ConfigError
from shardax.kernels.matmul import matmul_transposed
from shardax.nn.adapter import adapter_of
from shardax.parallel.rows import is_intercepted
from shardax.quant.dense_values import take_rows
from shardax.quant.packed import PackedArray


class Embed(nnx.Embed):
    """An `nnx.Embed` whose table `[vocab, features]` is dense, or packed in groups along `features`.

    It takes the arguments of `nnx.Embed`. A look-up unpacks only the rows that it returns, and `attend`,
    the tied head, multiplies by the packed table.
    """

    def __call__(
        self, inputs: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None
    ) -> jax.Array:
        """Maps integer `inputs` `[...]` to `[..., features]`."""
        table = self.embedding.get_value()
        if not isinstance(table, PackedArray):
            rows = super().__call__(inputs, out_sharding)
        elif not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ConfigError(f"An embedding looks up integers, but got {inputs.dtype}.")
        else:
            rows = take_rows(table, inputs).astype(self.dtype or table.dtype)
        adapter = adapter_of(self)
        if adapter is not None:
            rows += adapter.look_up(inputs).astype(rows.dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(
        self, query: jax.Array, out_sharding: NamedSharding | PartitionSpec | None = None
    ) -> jax.Array:
        """Maps `query` `[..., features]` to its product with every row, `[..., vocab]`."""
        table = self.embedding.get_value()
        dtype = self.dtype or jnp.result_type(query, table.dtype)
        if not isinstance(table, PackedArray):
            table = table.astype(dtype)
        if is_intercepted(self) and not isinstance(table, PackedArray):
            scores = super().attend(query)
        else:
            scores = matmul_transposed(jnp.asarray(query, dtype), table)
        adapter = adapter_of(self)
        if adapter is not None and adapter.attends:
            scores += adapter.attend(query).astype(dtype)
        return scores if out_sharding is None else jax.sharding.reshard(scores, out_sharding)
