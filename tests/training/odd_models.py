"""Small models whose sizes divide no mesh, with batches and a one-device reference."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import shardax as sx

SHAPES = {"square": (64, 64), "column": (7, 1), "bias": (6,), "single": (1,), "scalar": ()}


def values(*shape, seed=0, scale=0.3):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) * scale, jnp.float32)


class Odd(nnx.Module):
    def __init__(self):
        for name, shape in SHAPES.items():
            setattr(self, name, nnx.Param(values(*shape)))

    def __call__(self, x):
        return odd_forward({name: getattr(self, name)[...] for name in SHAPES}, x)


def odd_parameters():
    return {name: values(*shape) for name, shape in SHAPES.items()}


def odd_forward(weights, x):
    hidden = jnp.tanh(x @ weights["square"])
    first = (hidden[:, :7] @ weights["column"])[:, 0] + weights["single"]
    return first + hidden[:, 7:13] @ weights["bias"] + weights["scalar"] * (hidden**2).mean(axis=1)


def batch_of(rows=120, seed=0):
    """Inputs, targets and a mask that leaves the first device of any mesh here with few rows or none."""
    rng = np.random.default_rng(seed)
    mask = (rng.random(rows) < 0.7) & (np.arange(rows) >= rows // 3)
    x, y = rng.normal(size=(rows, 64)), rng.normal(size=rows)
    return {"x": x.astype(np.float32), "y": y.astype(np.float32), "mask": mask}


def masked_loss(model, batch):
    outputs = model(batch["x"]) if callable(model) else odd_forward(model, batch["x"])
    return sx.Mean(((outputs - batch["y"]) ** 2 * batch["mask"]).sum(), batch["mask"].sum())


def plain_loss(model, batch):
    mean = masked_loss(model, batch)
    return mean.total / mean.count


def ragged(world):
    return sx.Ragged("fsdp", (2, 0, 1, 3, 1, 1, 0, 2)[:world], block=4)


def logical(tree):
    """Each leaf of a tree in any layout, by path, as a NumPy array of its logical shape."""
    whole = sx.unshard(tree)
    state = nnx.state(whole) if isinstance(whole, nnx.Pytree) else whole
    return {jax.tree_util.keystr(path): _host(leaf) for path, leaf in jax.tree.leaves_with_path(state)}


def _host(leaf):
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_close(actual, expected, tolerance=2e-6):
    """Equal to float32 rounding, measured against each array's largest value."""
    actual, expected = logical(actual), logical(expected)
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        assert actual[path].shape == array.shape, path
        bound = tolerance * max(np.abs(array).max(initial=0), 1)
        np.testing.assert_allclose(actual[path], array, rtol=0, atol=bound, err_msg=path)
