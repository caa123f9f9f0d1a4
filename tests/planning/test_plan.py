import logging
import tracemalloc

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax import errors
from tests.files import numbered, saved
from tests.meshes import mesh_of


def slot(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 4, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 3, use_bias=False, rngs=rngs) for _ in range(2)])
        self.head = self.embed.embedding


NET = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
RULES = {"embed.embedding": "wte", "head": "lm_head", "layers.{i}.kernel": sx.key("h.{i}.weight").T}
WEIGHTS = {"wte": numbered(5, 4), "h.0.weight": numbered(3, 4), "h.1.weight": numbered(3, 4, first=50)}


def test_an_nnx_model_loads_into_flat_shards_with_its_tie(tmp_path):
    plan = sx.plan(NET, saved(tmp_path, WEIGHTS), RULES, mesh=mesh_of(x=3), layouts=sx.Flat("x"))
    assert plan.checkpoint.bytes_read == 0
    assert (plan.device_bytes, plan.padding_bytes) == ((60, 60, 60), (0, 0, 4))
    assert plan["head"] is plan["embed.embedding"] and len(plan) == 3
    model = plan.load()
    assert nnx.graphdef(plan.abstract()) == nnx.graphdef(model)
    assert model.head is model.embed.embedding and model.head[...].buffer.shape == (21,)
    np.testing.assert_array_equal(sx.unshard(model).layers[1].kernel[...], WEIGHTS["h.1.weight"].T)
    assert plan.checkpoint.bytes_read == sum(weight.nbytes for weight in WEIGHTS.values())


def test_linen_variables_load_by_their_own_paths_and_keep_the_layout_of_like():
    variables = linen.Dense(4).init(jax.random.key(0), jnp.ones(2))
    sharding = NamedSharding(mesh_of(x=2), P("x"))
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), variables)
    loaded = sx.plan(like, variables).load()
    assert loaded["params"]["kernel"].sharding == sharding
    np.testing.assert_array_equal(loaded["params"]["kernel"], variables["params"]["kernel"])


def test_a_tie_is_filled_from_whichever_key_is_there_and_a_differing_twin_is_refused():
    rest = {key: value for key, value in WEIGHTS.items() if key != "wte"}
    for source in ({"lm_head": WEIGHTS["wte"]}, {"lm_head": WEIGHTS["wte"], "wte": WEIGHTS["wte"]}):
        np.testing.assert_array_equal(sx.plan(NET, rest | source, RULES).load().head[...], WEIGHTS["wte"])
    with pytest.raises(errors.TieMismatchError, match="'wte' and 'lm_head' hold different values"):
        sx.plan(NET, WEIGHTS | {"lm_head": -WEIGHTS["wte"]}, RULES).load()


def test_leaves_of_a_plain_tree_with_one_rule_are_one_array_read_once(tmp_path):
    plan = sx.plan({"a": slot(4, 2), "b": slot(4, 2)}, saved(tmp_path, {"w": numbered(4, 2)}), {"*": "w"})
    tree = plan.load()
    assert tree["a"] is tree["b"] and plan.checkpoint.bytes_read == 32


def test_fused_and_replicated_tensors_are_read_once(tmp_path):
    fused = numbered(64, 96)
    rules = {name: sx.key("qkv").split(3, index, axis=1, groups=4).T for index, name in enumerate("qkv")}
    like = dict.fromkeys("qkv", slot(32, 64))
    layouts = {"q": P(), "k": P("tp"), "v": sx.Flat("fsdp")}
    plan = sx.plan(like, saved(tmp_path, {"qkv": fused}), rules, mesh=mesh_of(fsdp=3, tp=2), layouts=layouts)
    np.testing.assert_array_equal(plan.load()["k"], fused.reshape(64, 4, 3, 8)[:, :, 1].reshape(64, 32).T)
    assert (plan.checkpoint.bytes_read, plan.checkpoint.reads) == (fused.nbytes, 1)


def test_stacks_run_in_numeric_order_and_nest_with_concatenation():
    source = {
        f"l{i}.e{e}.{n}": numbered(2, 3, first=100 * i + e) for i in range(2) for e in range(12) for n in "gu"
    }
    expert = sx.concat([sx.key("l{i}.e{e}.g"), "l{i}.e{e}.u"]).T
    rules = {"w": sx.stack(sx.stack(expert, over="e"), over="i")}
    loaded = sx.plan({"w": slot(2, 12, 3, 4)}, source, rules).load()["w"]
    np.testing.assert_array_equal(loaded[:, :, 0, 2], [range(12), range(100, 112)])
    for absent in ("l1.e7.u", "l1.e11.g"):
        with pytest.raises(errors.MissingSourceError, match=f"needs '{absent}'"):
            sx.plan({"w": slot(2, 12, 3, 4)}, {key: source[key] for key in source if key != absent}, rules)


def test_first_of_takes_the_form_that_is_there():
    rules = {"w": sx.first_of("new", sx.key("old").T, sx.keep())}
    like = {"w": np.zeros((2, 3), np.float32)}
    assert sx.plan(like, {"old": numbered(3, 2)}, rules).load()["w"][0, 1] == 3
    assert sx.plan(like, {"new": numbered(2, 3)}, rules).load()["w"][0, 1] == 2
    assert sx.plan(like, {}, rules).load()["w"][0, 1] == 0


def test_kept_values_come_from_the_function_that_builds_the_model():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(2, 4, use_bias=False, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
            nnx.Linear(4, 3, rngs=rngs),
        )

    source, rules = {"layers.0.kernel": numbered(2, 4), "pooler": numbered(1)}, {"layers.2.*": sx.keep()}
    plan = sx.plan(make, source, rules, ignore="pool*", mesh=mesh_of(x=3), layouts=sx.Flat("x"))
    model, fresh = sx.unshard(plan.load()), make()
    fresh.layers[0].kernel[...] = jnp.asarray(numbered(2, 4))
    np.testing.assert_allclose(model(jnp.ones((4, 2))), fresh(jnp.ones((4, 2))), rtol=1e-5)
    assert plan.ignored == ("pooler",) and plan["layers.2.bias"].kept
    with pytest.raises(errors.MissingSourceError, match="only its shape"):
        sx.plan(nnx.eval_shape(make), source, rules, ignore="pool*")


def test_all_problems_are_reported_at_once_with_the_nearest_keys_and_nothing_read(tmp_path):
    source = {"up.weight": numbered(2, 3), "nrom.weight": numbered(3), "half": numbered(2, dtype=np.float16)}
    checkpoint = sx.open(saved(tmp_path, source))
    like = {"up": slot(3, 2), "norm": slot(3), "half": slot(2)}
    rules = {"up": "up.weight", "norm": "norm.weight"}
    with pytest.raises(errors.MismatchError) as raised:
        sx.plan(like, checkpoint, rules, mesh=mesh_of(x=2), layouts={"up": P(), "norm": P()})
    found = {type(problem): str(problem) for problem in raised.value.problems}
    assert "nearest key is 'nrom.weight' (" in found[errors.MissingSourceError]
    assert "'nrom.weight'" in found[errors.UnusedSourceError]
    assert "model.safetensors gives (2, 3). The shapes are transposes" in found[errors.ShapeMismatchError]
    assert "half is float32" in found[errors.DtypeMismatchError]
    assert "half has no layout" in found[errors.LayoutError]
    assert checkpoint.bytes_read == 0


@pytest.mark.parametrize(
    ("options", "dtype", "lossy"),
    [
        ({"cast": True}, "float16", True),
        ({"cast": "stored"}, "bfloat16", False),
        ({"dtype": "float32"}, "float32", False),
    ],
)
def test_a_cast_happens_only_as_permitted(options, dtype, lossy):
    plan = sx.plan({"w": slot(2, dtype=np.float16)}, {"w": numbered(2, dtype=jnp.bfloat16)}, **options)
    assert (plan.load()["w"].dtype, plan["w"].lossy) == (dtype, lossy)


@pytest.mark.parametrize(
    "rules",
    [
        lambda: {"w": "w.{i}"},
        lambda: {"w": sx.stack("w", over="e")},
        lambda: {"w": sx.key("w").reshape(5)},
        lambda: {"w": sx.keep().T},
        lambda: {"w": 3},
        lambda: {"w": sx.concat(["w", sx.key("w").T])},
    ],
)
def test_a_rule_that_cannot_apply_is_refused(rules):
    with pytest.raises(errors.ShardaxError) as raised:
        sx.plan({"w": slot(2, 3)}, {"w": numbered(2, 3)}, rules())
    assert isinstance(getattr(raised.value, "problems", [raised.value])[0], errors.RuleError)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_reads_its_own_rows_into_a_slot_of_the_local_shape(tmp_path, rank):
    folder, like, mesh = (
        saved(tmp_path, {"w": numbered(4, 2)}),
        {"w": slot(4, 2)},
        AbstractMesh((2,), ("tp",)),
    )
    plan = sx.plan(like, folder, mesh=mesh, layouts=P("tp"))
    shard = plan["w"].shard(rank)
    assert (shard.boxes, shard.local_shape) == ((sx.Box((2 * rank, 0), (2, 2)),), (2, 2))
    assert (shard.keys, shard.files, shard.nbytes, shard.stored_bytes) == (
        ("w",),
        (str(folder / "model.safetensors"),),
        16,
        16,
    )
    piece = plan.local(rank, like={"w": slot(2, 2)}).load()["w"]
    np.testing.assert_array_equal(piece, numbered(4, 2)[2 * rank : 2 * rank + 2])
    assert plan.checkpoint.bytes_read == 16
    with pytest.raises(errors.ShapeMismatchError, match=r"holds \(2, 2\).*is \(4, 2\)"):
        plan.local(rank, like=like)
    with pytest.raises(errors.ShapeMismatchError, match="with no layout"):
        sx.plan(like, folder).local(0, like={"w": slot(2, 2)})
    with pytest.raises(errors.LayoutError, match="w has no layout"):
        sx.plan(like, folder, mesh=mesh, layouts={"v": P("tp")})
    with pytest.raises(errors.LayoutError, match="abstract"):
        plan.load()


def test_expert_and_tensor_splits_are_each_applied_once(tmp_path):
    experts, mesh = numbered(4, 8, 2), AbstractMesh((2, 2), ("ep", "tp"))
    plan = sx.plan({"w": slot(4, 8, 2)}, saved(tmp_path, {"w": experts}), mesh=mesh, layouts=P("ep", "tp"))
    assert (plan["w"].shard(3).local_shape, plan["w"].shard(3).stored_bytes) == ((2, 4, 2), 64)
    np.testing.assert_array_equal(plan.local(3).load()["w"], experts[2:4, 4:])
    assert plan.checkpoint.bytes_read == 64


def test_a_rank_quantizes_its_own_rows_and_takes_an_overlaid_piece_whole(tmp_path):
    dense = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    plan = sx.plan(
        {"kernel": slot(32, 4)},
        saved(tmp_path, {"w": dense}),
        {"kernel": sx.key("w").T},
        mesh=AbstractMesh((2,), ("tp",)),
        layouts=P(None, "tp"),
        quantize=sx.MXFP4(),
    )
    piece = plan.local(1, like={"kernel": slot(32, 2)}).load()["kernel"]
    assert piece.words.size == 8 and plan.checkpoint.bytes_read == dense[2:].nbytes and plan["kernel"].lossy
    np.testing.assert_array_equal(piece.words, sx.quantize(dense[2:].T, sx.MXFP4()).words)
    overlaid = plan.local(0, overlay={"kernel": piece}).load()["kernel"]
    np.testing.assert_array_equal(sx.dequantize(overlaid), sx.dequantize(piece))
    assert plan.checkpoint.bytes_read == dense[2:].nbytes
    with pytest.raises(errors.ShapeMismatchError, match="the overlay's piece"):
        plan.local(0, overlay={"kernel": sx.quantize(dense.T, sx.MXFP4())})


@pytest.mark.parametrize("format", [sx.Affine(3, 32), sx.Int8(), sx.MXFP4()])
@pytest.mark.parametrize("layout", [sx.Ragged("x", (1, 0, 3, 1)), P("x"), P(None, "x")])
def test_quantizing_on_load_equals_quantizing_afterwards(tmp_path, format, layout):
    dense = np.random.default_rng(0).normal(size=(12, 128)).astype(jnp.bfloat16)
    like = nnx.eval_shape(lambda: nnx.Linear(128, 12, use_bias=False, rngs=nnx.Rngs(0)))
    rules = {"kernel": sx.key("w").T}
    plan = sx.plan(
        like, saved(tmp_path, {"w": dense}), rules, mesh=mesh_of(x=4), layouts=layout, quantize=format
    )
    loaded = sx.unshard(plan.load()).kernel.get_value()
    for name, part in sx.quantize(dense.T, format).parts().items():
        np.testing.assert_array_equal(loaded.parts()[name], part, strict=True)
    assert plan.checkpoint.bytes_read == dense.nbytes


def test_a_weight_that_cannot_be_quantized_is_named():
    with pytest.raises(errors.QuantizationError, match="up.kernel"):
        sx.plan({"up": {"kernel": slot(48, 2)}}, {"up.kernel": numbered(48, 2)}, quantize=sx.Affine())
    with pytest.raises(errors.QuantizationError, match="up.kernel"):
        sx.plan(
            {"up": {"kernel": slot(64, 2)}}, {"up.kernel": numbered(64, 2) * np.nan}, quantize=sx.Affine()
        ).load()


def test_hosts_report_what_loading_their_ranks_then_reads(tmp_path):
    source = {"rows": numbered(64, 8), "columns": numbered(64, 8), "more columns": numbered(64, 8)}
    layouts = {"rows": P("x"), "*columns": P(None, "x")}
    plan = sx.plan(source, saved(tmp_path, source), mesh=AbstractMesh((4,), ("x",)), layouts=layouts)
    assert [(host.ranks, host.needed) for host in plan.hosts(2)] == [((0, 1), 3072), ((2, 3), 3072)]
    host = plan.hosts(1)[2]
    plan.local(2).load()
    assert host.needed == 1536 < host.fetched == plan.checkpoint.bytes_read


def test_explain_names_the_bytes_of_one_element(tmp_path):
    source = {f"e.{e}": numbered(3, 4, dtype=np.float16, first=20 * e) for e in range(2)}
    rules = {"w": sx.stack(sx.key("e.{e}").T, over="e").astype(np.float32)}
    plan = sx.plan({"w": slot(2, 4, 3)}, saved(tmp_path, source), rules)
    origin = plan["w"].explain((1, 3, 1))
    assert (origin.key, origin.index, origin.steps) == ("e.1", (1, 3), ("astype(float32)",))
    assert (
        np.fromfile(origin.file, np.float16, 1, offset=origin.byte_offset) == plan.load()["w"][1, 3, 1] == 27
    )
    with pytest.raises(errors.GeometryError):
        plan["w"].explain((2, 0, 0))


def test_progress_counts_up_to_the_bytes_held_and_details_are_logged(caplog):
    calls = []
    with caplog.at_level(logging.DEBUG, "shardax"):
        sx.plan(NET, WEIGHTS, RULES).load(lambda done, message: calls.append((done, message)))
    assert calls[1:] == [(80, "embed.embedding"), (128, "layers.0.kernel"), (176, "layers.1.kernel")]
    assert "loaded layers.1.kernel" in caplog.text


def test_a_budget_bounds_the_memory_beside_the_result(tmp_path):
    folder = saved(tmp_path, {"w": np.ones((2048, 2048), np.float16)})
    plan = sx.plan({"w": slot(2048, 2048)}, folder, {"w": sx.key("w").T}, cast=True)
    plan.load()

    def extra_bytes(budget):
        tracemalloc.start()
        plan.load(budget=budget, threads=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - 4 * 2048**2

    assert extra_bytes(2 << 20) < 2 << 20 < extra_bytes(256 << 20)


def test_the_keys_of_an_alternative_that_is_only_partly_there_are_left_over():
    rules = {"w": sx.first_of(sx.concat(["gate", "up"]), "fused")}
    with pytest.raises(errors.UnusedSourceError, match="'gate'"):
        sx.plan({"w": slot(2, 2)}, {"gate": numbered(1, 2), "fused": numbered(2, 2)}, rules)


def test_a_tie_whose_rules_take_different_parts_of_one_tensor_is_refused():
    rules = RULES | {"embed.embedding": sx.key("wte")[:5], "head": sx.key("wte")[5:]}
    with pytest.raises(errors.TieMismatchError, match="different values of 'wte'"):
        sx.plan(NET, WEIGHTS | {"wte": numbered(10, 4)}, rules).load()


def test_a_mistake_in_every_layer_is_one_line_and_hides_no_other():
    source = {f"h.{i}.w": numbered(2, 3) for i in range(50)}
    like = {"h": [{"w": slot(3, 2)}] * 50}
    with pytest.raises(errors.MismatchError, match="same goes for 49 more.*\n.*'spare'") as raised:
        sx.plan(like, source | {"spare": numbered(1)})
    assert len(raised.value.problems) == 51
    with pytest.raises(errors.RuleError) as raised:
        sx.plan(like, source, {"*": sx.key("*").reshape(5)})
    assert len(raised.value.problems) == 50
    with pytest.raises(errors.LayoutError, match="needs a mesh") as raised:
        sx.plan(source, source, layouts=sx.Flat("x"))
    assert len(raised.value.problems) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: sx.open(3),
        lambda tree: sx.open(tree, config="config.json"),
        lambda tree: sx.open({"w": np.array(["text"])}),
        lambda tree: sx.open(tree)["w"][True],
        lambda tree: sx.plan(tree, tree, dtype="bf16"),
        lambda tree: sx.plan(tree, tree, ignore=[3]),
        lambda tree: sx.plan(tree, tree, layouts={("w",): P()}, mesh=mesh_of(x=2)),
        lambda tree: sx.plan(tree, tree, {"w": sx.key("w").astype(None)}),
        lambda tree: sx.plan(tree, tree, {"w": sx.key("w").split(2, "q")}),
        lambda tree: sx.plan(tree, tree, {"w": sx.key("w").add("1")}),
        lambda tree: sx.plan(tree, tree, {"w": sx.concat(["w"], axis="0")}),
        lambda tree: sx.plan(tree, tree).local("0"),
        lambda tree: sx.plan(tree, tree)[0],
        lambda tree: sx.plan(tree, tree)["w"].explain((0.5, 1)),
        lambda tree: sx.plan(tree, tree).export(tree, None),
    ],
)
def test_an_argument_of_the_wrong_kind_gives_a_typed_error(call):
    with pytest.raises(errors.ShardaxError):
        call({"w": numbered(2, 2)})


def test_a_kept_dense_array_has_no_format():
    like = {"read": slot(2), "kept": jnp.ones(2)}
    assert sx.plan(like, {"read": numbered(2)}, {"kept": sx.keep()})["kept"].format is None


def test_a_path_without_a_rule_is_its_own_key_whatever_it_looks_like(tmp_path):
    tensors = {"*": numbered(3), "loss{val}.*": numbered(2)}
    plan = sx.plan({key: slot(*value.shape) for key, value in tensors.items()}, tensors)
    plan.export(plan.load(), tmp_path)
    assert {key: view.load().tolist() for key, view in sx.open(tmp_path).items()} == {
        key: value.tolist() for key, value in tensors.items()
    }
