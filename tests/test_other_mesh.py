"""Every verb gives the same inside `jax.set_mesh` of a mesh that the model is not on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from tests.meshes import mesh_of

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = np.arange(8).reshape(2, 4)
FLAT = sx.Flat("own")


def loss(model, tokens):
    return model.log_probs(tokens, tokens).mean()


def adapted(model):
    return sx.nn.add_lora(model, "*.q_proj", rank=2, rngs=nnx.Rngs(0))


def saved(model, path):
    sx.save(path, model)
    return sx.restore(path, model)


def exported(model, path):
    sx.save_pretrained(model, path)
    return sx.load_pretrained(path, mesh_of(first=4, own=2), FLAT, quantize=sx.Int8())


def with_saved_adapter(model, path):
    sx.models.save_adapter(adapted(model), path)
    return sx.models.load_adapter(model, path)


VERBS = {
    "shard": lambda model, path: sx.shard(model, None, dtype=jnp.bfloat16),
    "unshard": lambda model, path: sx.unshard(model),
    "quantize": lambda model, path: sx.dequantize(sx.quantize(model, sx.Affine(4, 32))),
    "create": lambda model, path: sx.models.create(CONFIG, mesh=mesh_of(first=4, own=2), layouts=FLAT),
    "save": saved,
    "export": exported,
    "lora": lambda model, path: sx.nn.merge_lora(adapted(model)),
    "adapter": with_saved_adapter,
    "resize": lambda model, path: sx.models.resize_vocab(model, 40),
    "head": lambda model, path: sx.models.with_head(model, 2, rngs=nnx.Rngs(0)).classify(TOKENS),
    "call": lambda model, path: model(TOKENS),
    "ends": lambda model, path: model.unembed(model.embed(TOKENS)),
    "grad": lambda model, path: sx.value_and_grad(loss)(model, TOKENS),
    "evaluate": lambda model, path: sx.evaluate(loss)(model, TOKENS),
    "optimizer": lambda model, path: sx.optimizer(optax.adafactor(0.1), model).init(nnx.state(model)),
    "generate": lambda model, path: sx.generate(model, TOKENS, 2),
    "sample": lambda model, path: sx.models.sample(model, TOKENS, 2, key=jax.random.key(0)).log_probs,
    "matmul": lambda model, path: sx.matmul(
        np.ones((1, 32), "f4"), sx.unshard(model).lm_head.kernel.get_value()
    ),
    "batch": lambda model, path: sx.global_batch(TOKENS, mesh_of(first=4, own=2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_ignores_the_other_mesh(verb, tmp_path):
    model = sx.models.create(CONFIG, mesh=mesh_of(first=4, own=2), layouts=FLAT)
    want = VERBS[verb](model, tmp_path / "outside")
    with jax.set_mesh(mesh_of(explicit=True, other=4)):
        got = VERBS[verb](model, tmp_path / "inside")
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours, theirs)
