import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from safetensors.numpy import load_file

import shardax as sx
from shardax.errors import ConfigError, MismatchError, MissingSourceError, RuleError, ShardaxWarning
from tests.meshes import mesh_of

FOLDER = Path(__file__).parent.parent / "fixtures/porting"  # written by `torch_side.py zoo`
WEIGHTS, OUTPUTS = (load_file(FOLDER / f"{name}.safetensors") for name in ("model", "outputs"))
X = OUTPUTS["input"].transpose(0, 2, 3, 1)
RENAME = {"blocks.{i}.norm": "blocks.{i}.0", "blocks.{i}.fc": "blocks.{i}.1"}
LINEN_RENAME = {"blocks_{i}.norm": "blocks.{i}.0", "blocks_{i}.fc": "blocks.{i}.1"}


def forward(zoo, x):
    x = zoo.act(zoo.batch(zoo.grouped(zoo.conv(x))))
    pixels = zoo.group(zoo.mirrored(zoo.up(x))).reshape(1, -1, 4)
    x = zoo.line(pixels) + zoo.embed(jnp.array([3])) + zoo.shift[...]
    x = zoo.cross(zoo.attn(x) + x, pixels) + x
    for block in zoo.blocks:
        x = block(x)
    return zoo.rms(x)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.fc = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.fc(self.norm(x))


class Zoo(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 4, (3, 3), rngs=rngs)
        self.grouped = nnx.Conv(4, 4, (3, 3), feature_group_count=2, rngs=rngs)
        self.batch = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.act = nnx.PReLU()
        self.up = nnx.ConvTranspose(4, 4, (2, 2), 2, padding="VALID", transpose_kernel=True, rngs=rngs)
        self.mirrored = nnx.ConvTranspose(4, 4, (3, 2), padding="VALID", rngs=rngs)
        self.group = nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=rngs)
        self.line = nnx.Conv(4, 8, 3, padding="VALID", rngs=rngs)
        self.embed = nnx.Embed(8, 8, rngs=rngs)
        self.shift = nnx.Param(jnp.zeros((1, 8)))
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.cross = nnx.MultiHeadAttention(2, 8, in_kv_features=4, decode=False, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(2)])
        self.rms = nnx.RMSNorm(8, rngs=rngs)

    __call__ = forward


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(8, name="fc")(linen.LayerNorm(1e-5, name="norm")(x))


class LinenZoo(linen.Module):
    def setup(self):
        self.conv, self.grouped = linen.Conv(4, (3, 3)), linen.Conv(4, (3, 3), feature_group_count=2)
        self.batch, self.act = linen.BatchNorm(use_running_average=True), linen.PReLU()
        self.up = linen.ConvTranspose(4, (2, 2), (2, 2), padding="VALID", transpose_kernel=True)
        self.mirrored = linen.ConvTranspose(4, (3, 2), padding="VALID")
        self.group, self.line = linen.GroupNorm(2, epsilon=1e-5), linen.Conv(8, 3, padding="VALID")
        self.embed, self.shift = linen.Embed(8, 8), self.param("shift", linen.initializers.zeros, (1, 8))
        self.attn, self.cross = linen.MultiHeadAttention(2), linen.MultiHeadDotProductAttention(2)
        self.blocks, self.rms = [LinenBlock(), LinenBlock()], linen.RMSNorm()

    def __call__(self, x):
        return forward(self, x)


@pytest.fixture(scope="module")
def like():
    return nnx.eval_shape(Zoo)


@pytest.fixture(scope="module")
def plan(like):
    return sx.plan(like, FOLDER / "model.safetensors", sx.torch_rules(like, RENAME))


def proposed(error):
    return ast.literal_eval("{" + "\n".join(re.findall(r'^    ".*', str(error.value), re.MULTILINE)) + "\n}")


def test_every_kind_of_nnx_layer_gives_pytorchs_output(plan):
    np.testing.assert_allclose(jax.jit(forward)(plan.load(), X), OUTPUTS["result"], atol=1e-5)


@pytest.mark.slow
def test_every_kind_of_linen_layer_gives_pytorchs_output():
    def make():
        return LinenZoo().init(jax.random.key(0), X)

    plan = sx.plan(make, WEIGHTS, sx.torch_rules(make, LINEN_RENAME))
    found = plan.compare(
        plan.load(), jax.jit(lambda variables: LinenZoo().apply(variables, X)), OUTPUTS, tolerance=1e-5
    )
    assert found.first is None and {"conv", "attn", "blocks_1", "rms"} <= {
        module.path for module in found.modules
    }


def test_an_export_from_shards_is_pytorchs_file_with_its_counters(plan, tmp_path):
    assert plan.skipped == ("batch.num_batches_tracked",) and "Skipped: batch.num_b" in str(sx.show(plan))
    plan.export(sx.shard(plan.load(), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3)), tmp_path)
    np.testing.assert_equal({key: np.asarray(view) for key, view in sx.open(tmp_path).items()}, WEIGHTS)


def test_the_table_is_an_ordinary_one_and_the_plan_shows_keys_and_steps(like, plan):
    assert repr(sx.torch_rules(like, RENAME)["blocks.{i}.fc.kernel"]) == "key('blocks.{i}.1.weight').T"
    assert plan["attn.key.kernel"].steps == ("split((1, 1, 1), 1)", "T", "reshape(8, 2, 4)")
    assert re.search(r"blocks.\{0-1\}.fc.kernel .* blocks.\{0-1\}.1.weight +T\n", str(sx.show(plan)))


def test_a_wrong_transpose_of_a_square_weight_is_found_at_its_module(like):
    rules = sx.torch_rules(like, RENAME) | {"blocks.1.fc.kernel": "blocks.1.1.weight"}
    plan = sx.plan(like, WEIGHTS, rules)
    found = plan.compare(plan.load(), jax.jit(lambda model: model(X)), OUTPUTS)
    assert (found.first.path, found.first.name) == ("blocks.1.fc", "blocks.1.1")
    assert "blocks.1.fc is the first" in repr(found)
    with pytest.raises(MissingSourceError, match="output of no module"):
        plan.compare(plan.load(), lambda model: None, OUTPUTS)


def test_names_that_differ_are_proposed_and_never_applied(like, plan):
    with pytest.raises(MissingSourceError) as error:
        sx.plan(like, WEIGHTS, sx.torch_rules(like))
    assert proposed(error) == RENAME and len(str(error.value).splitlines()) == 3


def test_a_prefix_on_every_key_is_one_proposal():
    like = nnx.eval_shape(lambda: nnx.List([Block(nnx.Rngs(0)) for _ in range(12)]))
    shapes = {"norm.weight": (8,), "norm.bias": (8,), "fc.weight": (8, 8), "fc.bias": (8,)}
    stored = {f"module.{i}.{key}": np.zeros(shape, "f") for i in range(12) for key, shape in shapes.items()}
    with pytest.raises(MissingSourceError) as error:
        sx.plan(like, stored, sx.torch_rules(like))
    assert proposed(error) == {"": "module"}
    assert len(sx.plan(like, stored, sx.torch_rules(like, proposed(error)))) == 48


def attention():
    return nnx.Dict(attn=nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))


def test_fused_attention_is_proposed_and_split_in_order(plan):
    names = {"qkv": "attn.in_proj_", "proj": "attn.out_proj."}
    stored = {
        f"attn.{new}.{end}": WEIGHTS[old + end] for new, old in names.items() for end in ("weight", "bias")
    }
    with pytest.raises(MissingSourceError) as error:
        sx.plan(attention, stored, sx.torch_rules(attention))
    assert proposed(error) == {"attn.query+key+value": "attn.qkv", "attn.out": "attn.proj"}
    one_by_one = {f"attn.{role}": "attn.qkv" for role in ("value", "query", "key")} | {"*.out": "*.proj"}
    for rename in (proposed(error), one_by_one):
        loaded = sx.plan(attention, stored, sx.torch_rules(attention, rename)).load()
        np.testing.assert_equal(
            *(list(map(np.asarray, jax.tree.leaves(m.attn))) for m in (loaded, plan.load()))
        )


def test_a_layer_that_pytorch_keeps_in_pieces_is_joined():
    like = nnx.eval_shape(lambda: nnx.Dict(both=nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))))
    stored = {"mlp.up.weight": np.ones((1, 2), "f"), "mlp.gate.weight": np.zeros((2, 2), "f")}
    model = sx.plan(like, stored, sx.torch_rules(like, {"both": "mlp.gate+up"})).load()
    assert model.both.kernel[...].tolist() == [[0, 0, 1]] * 2


def test_a_scan_is_stacked_from_the_layers_and_compared_step_by_step():
    class Step(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return LinenBlock(name="block")(x), None

    net = linen.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    x = OUTPUTS["cross"] + OUTPUTS["line"].swapaxes(1, 2) + OUTPUTS["embed"] + WEIGHTS["shift"]

    def make():
        return net.init(jax.random.key(0), x, None)

    stored = {key: value for key, value in WEIGHTS.items() if key.startswith("blocks")}
    stored["blocks.1.0.bias"] = stored["blocks.1.0.bias"] + 1
    plan = sx.plan(
        make, stored, sx.torch_rules(make, {"block.norm": "blocks.{i}.0", "block.fc": "blocks.{i}.1"})
    )
    found = plan.compare(plan.load(), lambda variables: net.apply(variables, x, None), OUTPUTS)
    assert [module.error < 1e-5 for module in found.modules] == [True, True, False, False]
    assert found.first.path == "block.norm[1]"


def test_a_scan_of_layers_that_one_side_fuses_agrees_even_if_it_was_compiled_before():
    class Step(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            q, k, both, out = (linen.Dense(2, use_bias=False, name=n) for n in ("q", "k", "both", "out"))
            return out(both(q(x) * k(x))), None

    net = linen.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    normal, x = np.random.default_rng(0).normal, np.ones((1, 2), "f")
    stored, outputs, y = {}, {}, x

    def linear(name, width, x):
        stored[f"{name}.weight"] = np.float32(normal(size=(width, 2)))
        return outputs.setdefault(name, x @ stored[f"{name}.weight"].T)

    for i in range(2):
        y = np.multiply(*np.hsplit(linear(f"h.{i}.qk", 4, y), 2))
        y = linear(f"h.{i}.out", 2, np.hstack([linear(f"h.{i}.{name}", 1, y) for name in "ab"]))

    def make():
        return net.init(jax.random.key(0), x, None)

    rename = {"q+k": "h.{i}.qk", "both": "h.{i}.a+b", "out": "h.{i}.out"}
    plan = sx.plan(make, stored, sx.torch_rules(make, rename))
    variables, run = plan.load(), jax.jit(lambda variables: net.apply(variables, x, None))
    run(variables)
    found = plan.compare(variables, run, outputs)
    assert found.first is None and [module.path for module in found.modules] == ["out[0]", "out[1]"]


def test_a_stack_that_is_called_at_once_and_outputs_that_are_masked_alike_are_no_difference():
    class Masked(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x).at[0].set(-np.inf)

    def make():
        stack = nnx.vmap(lambda key: nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(key)))
        head = Masked(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        return nnx.Dict(experts=stack(jax.random.split(jax.random.key(0))), head=head)

    def run(model):
        return model.head(nnx.vmap(lambda expert: expert(np.ones(2, "f")))(model.experts).sum(0))

    stored = {f"{name}.weight": np.eye(2, dtype="f") for name in ("e.0", "e.1", "head")}
    outputs = {"e.0": np.ones(2, "f"), "e.1": np.ones(2, "f"), "head": np.float32([-np.inf, 2])}
    like = nnx.eval_shape(make)
    plan = sx.plan(like, stored, sx.torch_rules(like, {"experts": "e.{i}"}))
    assert [(m.path, m.error) for m in plan.compare(plan.load(), run, outputs).modules] == [("head", 0)]


def test_a_weight_of_the_right_size_but_the_wrong_shape_is_not_reshaped_into_heads():
    like = nnx.eval_shape(lambda: nnx.LinearGeneral(4, (2, 3), use_bias=False, rngs=nnx.Rngs(0)))
    with pytest.raises(RuleError, match=r"is \(4, 6\), where PyTorch's layer of this size has \(6, 4\)"):
        sx.plan(like, {"weight": np.zeros((4, 6), "f")}, sx.torch_rules(like))


@pytest.mark.parametrize(
    ("like", "rename", "error", "message"),
    [
        (linen.Dense(2), None, ConfigError, "net.init"),
        ({"params": {"kernel": np.zeros((2, 2))}}, None, ConfigError, "net.init"),
        (attention, ["attn"], RuleError, "is a dict"),
        (attention, {"attn": "layers.{i}.attn"}, RuleError, "both sides"),
        (attention, {"attn.query+kye": "qk"}, RuleError, "attn.kye"),
    ],
)
def test_what_gives_no_rules_is_refused(like, rename, error, message):
    with pytest.raises(error, match=message):
        sx.torch_rules(like, rename)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rules": {"atn.kernel": sx.key("attn.kernel").T}},
            "'atn.kernel' matches no parameter.*'attn.kernel'",
        ),
        ({"rules": {"*": "*", "*.kernel": sx.key("*.kernel").T}}, "never used"),
    ],
)
def test_a_rule_that_no_parameter_takes_is_refused(options, message):
    tree = {"attn": {"kernel": np.zeros((2, 2), "f")}}  # square, so it would load without its transpose
    with pytest.raises(RuleError, match=message):
        sx.plan(tree, tree, **options)


def test_a_literal_path_may_override_all_that_a_pattern_matches():
    tree = {"attn": {"kernel": np.zeros((2, 2), "f")}}
    rules = {"*.kernel": sx.key("*.kernel").T, "attn.kernel": "attn.kernel"}
    assert sx.plan(tree, tree, rules)["attn.kernel"].steps == ()


def test_a_layout_that_matches_nothing_warns():
    tree = {"attn": {"kernel": np.zeros((2, 2), "f")}}
    with pytest.warns(ShardaxWarning, match="layout for 'atn.*'"):
        sx.plan(tree, tree, layouts={"atn.*": sx.Flat("x"), "*": jax.P()}, mesh=mesh_of(x=2))


def test_an_ignored_key_may_be_absent_but_a_misspelt_glob_lets_none_through():
    tree = {"attn": {"kernel": np.zeros((2, 2), "f")}}
    assert sx.plan(tree, tree, ignore="pooler.*").ignored == ()
    with pytest.raises(sx.errors.UnusedSourceError, match="pooler.bias"):
        sx.plan(tree, tree | {"pooler": {"bias": np.zeros(2, "f")}}, ignore="poler.*")


def test_a_rename_that_matches_nothing_is_refused():
    with pytest.raises(RuleError, match="'atn.out' in `rename`.*'attn.out'"):
        sx.torch_rules(attention, {"atn.out": "proj"})


def test_missing_sources_give_shapes_and_their_advice_once():
    like = {name: np.zeros((2, 3), "f") for name in ("up", "down")}
    with pytest.raises(MismatchError) as error:
        sx.plan(like, {"up_": np.zeros((3, 2), "f")})
    assert "up (2, 3) has no rule" in str(error.value) and "nearest key is 'up_' (3, 2)" in str(error.value)
    assert str(error.value).count("sx.keep()") == 1
