"""A training state with every awkward kind of leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tests.training.odd_models import logical, values

ADAMW = optax.adamw(1e-2)


class Constant(nnx.Variable):
    pass


class Awkward(nnx.Module):
    def __init__(self, seed=0, depth=12):
        self.layers = nnx.List([nnx.Dict(gain=nnx.Param(values(5, seed=seed + i))) for i in range(depth)])
        self.named = nnx.Dict({"0": nnx.Param(values(7, 1, seed=seed))})
        self.embed = nnx.Param(values(11, 5, seed=seed))
        self.head = self.embed
        self.frozen = Constant(values(3, 3, seed=seed).astype(jnp.bfloat16))
        self.scalar = nnx.Param(values(seed=seed))
        self.nothing = nnx.Param(jnp.zeros((0,)))
        self.no_columns = nnx.Param(jnp.zeros((16, 0)))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))


def training_state(seed=0):
    model = Awkward(seed)
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    for index, (_, moment) in enumerate(nnx.to_flat_state(nnx.state(optimizer))):
        moment[...] = np.full(moment.shape, seed + index, moment.dtype)
    return {"model": model, "optimizer": optimizer, "step": 7 + seed, "key": jax.random.key(seed, impl="rbg")}


def assert_same(actual, expected):
    """Bit for bit, whatever the layouts."""
    actual, expected = logical(actual), logical(expected)
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        assert (actual[path].shape, actual[path].dtype) == (array.shape, array.dtype), path
        assert actual[path].tobytes() == array.tobytes(), path


def assert_same_buffers(actual, expected):
    """The same structure, and on each device the same bits, padding included."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if isinstance(ours, jax.Array):
            assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
            assert ours.dtype == theirs.dtype
        raw = jax.random.key_data if jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key) else np.asarray
        np.testing.assert_array_equal(raw(ours), raw(theirs))
