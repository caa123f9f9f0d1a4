"""Stand-ins for cuDNN's calls, in a program that is compiled for absent GPUs and never run.

cuDNN itself compiles only for a GPU that is present. A stand-in has its operands, results and workspace, and states
its work. So all that lies around the calls is compiled as in a real run, and the program can be sized and priced.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from shardax.kernels.attention.pieces import KernelCall

FORWARD = "shardax_cudnn_forward"
BACKWARD = "shardax_cudnn_backward"
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
"""With these XLA accepts a call that nothing implements."""

standing_in = jax.make_user_context(default_value=False)
"""Within `with standing_in(True)`, attention for an absent GPU takes the stand-ins. `jit` keeps such traces apart."""


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Stands in for the functions of `cudnn_calls`. A packed row is priced as one document, which is the most work.

    Attributes:
        earlier_share: How much of the keys before the first query is seen. Over all offsets it is a half.
    """

    earlier_share: float = 1.0

    def forward(
        self, piece: KernelCall, query: jax.Array, key: jax.Array, value: jax.Array, *, scale: float
    ) -> tuple[jax.Array, jax.Array]:
        """Returns arrays like the output and the log-sum-exp."""
        runs, time, heads, dim = query.shape
        results = [
            jax.ShapeDtypeStruct((runs, time, heads, value.shape[3]), query.dtype),
            jax.ShapeDtypeStruct((runs, heads, time), jnp.float32),
        ]
        features = dim + value.shape[3]  # the scores, and their product with the values
        output, log_sum = self._call(FORWARD, piece, features, results, query, key, value)
        return output, log_sum.swapaxes(1, 2)

    def backward(
        self,
        piece: KernelCall,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        log_sum: jax.Array,
        output: jax.Array,
        gradient: jax.Array,
        *,
        scale: float,
    ) -> list[jax.Array]:
        """Returns arrays like the gradients."""
        results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (query, key, value)]
        workspace = jax.ShapeDtypeStruct((backward_workspace(query, key, value),), jnp.uint8)
        features = 3 * query.shape[3] + 2 * value.shape[3]  # the scores again, and four gradients
        operands = query, key, value, log_sum.swapaxes(1, 2), output, gradient
        return self._call(BACKWARD, piece, features, [*results, workspace], *operands)[:3]

    def _call(
        self,
        name: str,
        piece: KernelCall,
        features: int,
        results: list[jax.ShapeDtypeStruct],
        *operands: jax.Array,
    ) -> list[jax.Array]:
        query = operands[0]
        if piece.mask is not None:
            operands += (jnp.where(piece.mask, 0, -1).astype(query.dtype),)
        operands += piece.lengths or ()
        keys = self._keys_seen(piece)
        flops = 2 * len(query) * piece.queries.length * query.shape[2] * keys * features
        call = jax.ffi.ffi_call(name, results, vmap_method="sequential")
        return list(call(*operands, flops=np.int64(flops), keys=np.int64(keys)))

    def _keys_seen(self, piece: KernelCall) -> int:
        """Returns how many keys a query of the piece sees on average."""
        if piece.causal:
            reach = min(piece.window or piece.keys.length, piece.keys.length)
            return reach - reach * (reach - 1) // (2 * piece.keys.length)
        share = self.earlier_share if piece.queries.start == 0 else 1
        return max(round(share * piece.keys.length), 1)


def backward_workspace(query: jax.Array, key: jax.Array, value: jax.Array) -> int:
    """Returns the bytes of the queries' gradient in float32, and the keys' and values' for each head of the queries."""
    group = query.shape[2] // key.shape[2]
    return 4 * query.size + (key.size + value.size) * key.dtype.itemsize * group
