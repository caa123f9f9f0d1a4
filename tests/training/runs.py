"""Ten steps of the odd model under the optimizers that matter, in any layout."""

import contextlib
import functools

import jax
import numpy as np
import optax
from flax import nnx

import shardax as sx
from shardax.layouts.buffers import shards_by_rank
from shardax.layouts.trees import flatten
from tests.training.odd_models import Odd, batch_of, masked_loss, plain_loss


def matrices(params):
    return jax.tree.map(lambda param: param.ndim > 1, params)


OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.1, mask=matrices)),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=2, momentum=0.9),
    "muon": optax.contrib.muon(1e-3),
}


@contextlib.contextmanager
def compilations():
    """A list that gets an entry whenever JAX lowers or compiles."""
    events = []

    def listen(event, duration, **details):
        if event.startswith("/jax/core/compile/") and "trace" not in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def train(model, tx, transform, steps=10):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @jax.jit
    def step(model, optimizer, batch):
        loss, grads = transform(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, loss

    if flat := flat_leaves(model):
        model, optimizer = sx.shard((model, optimizer), None, mesh=flat["square"].placement.mesh)
    batches = [batch_of(seed=seed) for seed in range(steps)]
    if jax.process_count() > 1:
        batches = sx.shard(batches, jax.P(), mesh=flat["square"].placement.mesh)
    with compilations() as compiled:
        model, optimizer, first = step(model, optimizer, batches[0])
    assert compiled
    losses = [float(first)]
    with compilations() as compiled:
        for batch in batches[1:]:
            model, optimizer, loss = step(model, optimizer, batch)
            losses.append(float(loss))
    assert not compiled
    return {"model": model, "optimizer": optimizer, "losses": np.array(losses)}


@functools.cache
def on_one_device(name):
    return train(Odd(), OPTIMIZERS[name], nnx.value_and_grad(plain_loss))


def in_shards(name, layouts, mesh):
    model = sx.shard(Odd(), layouts, mesh=mesh)
    return train(model, sx.optimizer(OPTIMIZERS[name]), sx.value_and_grad(masked_loss))


def flat_leaves(tree):
    return {leaf.path: leaf.value for leaf in flatten(tree)[0] if isinstance(leaf.value, sx.FlatArray)}


def assert_padding_is_zero(tree):
    for path, array in flat_leaves(tree).items():
        placement = array.placement
        assert array.buffer.sharding.is_equivalent_to(placement.buffer_sharding, array.buffer.ndim), path
        for rank, shard in shards_by_rank(array.buffer, placement).items():
            held = max((piece.stop for piece in placement.pieces(rank)), default=0)
            assert not np.asarray(shard).reshape(placement.piece_shape)[..., held:].any(), path
