"""ViT in NNX and ResNet-18 in Linen, from their published checkpoints and back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import shardax as sx
from shardax.errors import MismatchError
from shardax.planning.porting.transformers_names import RENAMED_TYPES
from tests.meshes import mesh_of
from tests.nn.stock import packed_paths
from tests.porting.peer import in_torch
from tests.porting.test_torch_rules import proposed

pytestmark = [pytest.mark.peers, pytest.mark.extended]

VIT, RESNET = "google/vit-base-patch16-224", "timm/resnet18.a1_in1k"
PIXELS = (
    np.random.default_rng(0).uniform(-1, 1, (3, 14, 14, 3)).astype(np.float32).repeat(16, 1).repeat(16, 2)
)
LAYER = "vit.encoder.layer.{i}"
VIT_NAMES = {
    "patches": "vit.embeddings.patch_embeddings.projection",
    "cls": "vit.embeddings.cls_token",
    "positions": "vit.embeddings.position_embeddings",
    "blocks.{i}.norm1": f"{LAYER}.layernorm_before",
    "blocks.{i}.attn": f"{LAYER}.attention.attention",
    "blocks.{i}.attn.out": f"{LAYER}.attention.output.dense",
    "blocks.{i}.norm2": f"{LAYER}.layernorm_after",
    "blocks.{i}.fc1": f"{LAYER}.intermediate.dense",
    "blocks.{i}.fc2": f"{LAYER}.output.dense",
    "norm": "vit.layernorm",
    "head": "classifier",
}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.fc1, self.fc2 = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)

    def __call__(self, x):
        x += self.attn(self.norm1(x))
        return x + self.fc2(nnx.gelu(self.fc1(self.norm2(x)), approximate=False))


class ViT(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.patches = nnx.Conv(3, 768, (16, 16), 16, rngs=rngs)
        self.cls, self.positions = nnx.Param(jnp.zeros((1, 1, 768))), nnx.Param(jnp.zeros((1, 197, 768)))
        self.blocks = nnx.List([Block(rngs) for _ in range(12)])
        self.norm, self.head = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs), nnx.Linear(768, 1000, rngs=rngs)

    def __call__(self, pixels):
        x = self.patches(pixels).reshape(len(pixels), -1, 768)
        x = jnp.concatenate([self.cls[...].repeat(len(x), 0), x], 1) + self.positions[...]
        return self.head(self.norm(sx.apply_layers(lambda block, x: block(x), self.blocks, x))[:, 0])


Conv = functools.partial(linen.Conv, use_bias=False)
Norm = functools.partial(linen.BatchNorm, use_running_average=True)


class Residual(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x):
        stride = self.width // x.shape[-1]
        y = linen.relu(Norm(name="bn1")(Conv(self.width, (3, 3), stride, 1, name="conv1")(x)))
        y = Norm(name="bn2")(Conv(self.width, (3, 3), 1, 1, name="conv2")(y))
        if stride > 1:
            x = Norm(name="skip_norm")(Conv(self.width, (1, 1), stride, name="skip")(x))
        return linen.relu(x + y)


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(Norm(name="bn1")(Conv(64, (7, 7), 2, 3, name="conv1")(x)))
        x = linen.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, block in np.ndindex(4, 2):
            x = Residual(64 << stage, name=f"layer{stage + 1}_{block}")(x)
        return linen.Dense(1000, name="fc")(x.mean((1, 2)))


logits_of = jax.jit(lambda model: model(PIXELS))


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "pixels.npy", PIXELS)
    return tmp_path


def test_resnet_in_linen_loads_with_renames_alone_and_goes_back(folder):
    def make():
        return ResNet().init(jax.random.key(0), PIXELS)

    names = {"layer{i}_{j}": "layer{i}.{j}"}
    names |= {
        f"layer{{i}}_0.{ours}": f"layer{{i}}.0.downsample.{n}" for n, ours in enumerate(("skip", "skip_norm"))
    }
    plan = sx.plan(make, RESNET, sx.torch_rules(make, names))
    variables = plan.load()
    plan.export(variables, folder / "back")
    assert len(plan.skipped) == 20
    back = sx.open(folder / "back")
    assert back.keys() == plan.checkpoint.keys()
    assert all(np.array_equal(back[key], view) for key, view in plan.checkpoint.items())

    in_torch(folder, "resnet", plan.checkpoint.side_file("model.safetensors"))
    run = jax.jit(lambda variables: ResNet().apply(variables, PIXELS))
    found = plan.compare(variables, run, folder / "outputs.safetensors", tolerance=1e-4)
    assert found.first is None and len(found.modules) >= 41, found
    np.testing.assert_allclose(run(variables), sx.open(folder / "outputs.safetensors")["result"], atol=1e-4)

    with pytest.raises(MismatchError) as error:
        sx.plan(make, RESNET, sx.torch_rules(make))
    by_proposal = sx.plan(make, RESNET, sx.torch_rules(make, proposed(error)))
    assert {path: entry.keys for path, entry in by_proposal.items()} == {
        path: e.keys for path, e in plan.items()
    }


def test_vit_in_nnx_loads_with_renames_alone(folder):
    plan = sx.plan(ViT, VIT, rules := sx.torch_rules(ViT, VIT_NAMES))
    in_torch(folder, "vit", VIT)
    want = sx.open(folder / "outputs.safetensors")
    np.testing.assert_allclose(logits_of(plan.load()), want["result"], atol=1e-4)

    with pytest.raises(MismatchError) as error:
        sx.plan(ViT, VIT, sx.torch_rules(ViT))
    by_proposal = sx.plan(ViT, VIT, sx.torch_rules(ViT, proposed(error)))
    assert {path: entry.keys for path, entry in by_proposal.items()} == {
        path: e.keys for path, e in plan.items()
    }

    untransposed = sx.key("vit.encoder.layer.7.attention.output.dense.weight").reshape(12, 64, 768)
    wrong = sx.plan(ViT, VIT, rules | {"blocks.7.attn.out.kernel": untransposed})
    found = wrong.compare(wrong.load(), lambda model: model(PIXELS), want)
    assert found.first.path == "blocks.7.attn.out", found


def test_vit_is_packed_tuned_on_three_devices_and_read_by_peft_and_transformers(folder):
    layout = {"mesh": mesh_of(fsdp=3), "layouts": sx.Flat("fsdp")}
    plan = sx.plan(ViT, VIT, sx.torch_rules(ViT, VIT_NAMES), quantize={"all-layers": sx.Int4()}, **layout)
    base = plan.load()
    assert len(packed_paths(base)) == 12 * 6 + 1
    targets = ["*.attn.query", "*.attn.out", "*.fc1"]
    model = sx.nn.add_lora(base, targets, rank=4, dropout=0.1, modules_to_save="head", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adam(1e-3)), wrt=nnx.LoRAParam)

    def loss_fn(model, pixels, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(pixels), labels).mean()

    @nnx.jit
    def step(model, optimizer):
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, PIXELS, np.arange(3))
        optimizer.update(model, grads)
        return loss

    first, second = step(model, optimizer), step(model, optimizer)
    assert second < first
    model.eval()
    plan.export(base, folder / "base")
    sx.models.save_adapter(model, folder / "adapter", plan=plan)
    plan.export(sx.nn.merge_lora(model), folder / "merged")
    on_one = functools.partial(sx.shard, layouts=jax.P(), mesh=mesh_of(fsdp=1))
    tuned, untuned = logits_of(on_one(model)), logits_of(on_one(base))
    assert np.abs(tuned - untuned).max() > 1
    theirs = in_torch(folder, "tuned_vit", "base", "adapter", "merged", "base")
    np.testing.assert_allclose(theirs, [tuned, tuned, untuned], atol=1e-3)


def test_an_adapter_that_peft_made_for_an_int8_vit_loads_through_the_plan(folder):
    sx.export(VIT, folder / "int8", quantize={"classifier": None, "*": sx.Int8()})
    want = in_torch(folder, "new_vit_adapter", "int8")
    plan = sx.plan(ViT, folder / "int8", sx.torch_rules(ViT, VIT_NAMES))
    np.testing.assert_allclose(
        logits_of(sx.models.load_adapter(plan.load(), folder / "theirs", plan=plan)), want, atol=1e-3
    )


def test_every_model_type_that_transformers_renames_is_known_to_be(tmp_path):
    assert set(in_torch(tmp_path, "renamed_types").tolist()) <= RENAMED_TYPES
