import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax import errors
from shardax.io.transfer.read_path import read_box
from tests.files import saved, stored
from tests.meshes import mesh_of

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent.parent / "fixtures/schemes"
CASES = sorted(path.name for path in FIXTURES.iterdir())
TURNED = {"kernel": sx.key("proj.weight").T}


def case(name):
    """A fixture's raw tensors, its settings and the weight that its tool decodes."""
    tensors = {key: read_box(view) for key, view in sx.open(FIXTURES / name, config={}).items()}
    settings = json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]
    return tensors, settings, np.load(FIXTURES / name / "weight.npy")


def dense(packed):
    return np.asarray(sx.dequantize(jax.device_get(sx.unshard(packed)), np.float32))


def assert_decodes_to(packed, expected):
    np.testing.assert_allclose(dense(packed), expected, atol=1e-6 * np.abs(expected).max())


def kernel_like(weight):
    return {"kernel": jax.ShapeDtypeStruct(weight.shape[::-1], np.float32)}


@pytest.mark.parametrize("name", CASES)
def test_a_published_weight_loads_packed_into_any_layout_and_is_exported_bit_for_bit(tmp_path, name):
    weight = np.load(FIXTURES / name / "weight.npy")
    size = sum(len(tensor["data"]) for tensor in stored(FIXTURES / name).values())
    layouts = [sx.Ragged("x", (2, 0, 1, 4)), P(None, "x"), P("x")]
    for layout, devices in zip(layouts, (4, 3 if len(weight) % 3 == 0 else 8, 2), strict=True):
        plan = sx.plan(kernel_like(weight), FIXTURES / name, TURNED, mesh=mesh_of(x=devices), layouts=layout)
        assert plan.checkpoint.bytes_read == 0 and not plan["kernel"].lossy
        tree = plan.load()
        assert plan.checkpoint.bytes_read <= size
        assert_decodes_to(tree["kernel"], weight.T)
        plan.export(tree, tmp_path)
        assert stored(tmp_path) == stored(FIXTURES / name)
        assert sx.open(tmp_path).config == plan.checkpoint.config


@pytest.mark.parametrize("name", ["mlx_3bit", "awq", "ct_int4_zeros", "ct_nvfp4", "gptq_4bit_ordered"])
def test_rules_split_and_stack_packed_weights(tmp_path, name):
    tensors, settings, weight = case(name)
    experts = {key.replace("proj", f"e.{e}"): value for key, value in tensors.items() for e in range(2)}
    folder = saved(tmp_path, experts, config={"quantization_config": settings})
    halves = {f"w{i}": sx.stack(sx.key("e.{e}.weight").split(2, i, groups=2).T, over="e") for i in range(2)}
    like = dict.fromkeys(halves, jax.ShapeDtypeStruct((2, 192, len(weight) // 2), np.float32))
    plan = sx.plan(like, folder, halves, mesh=mesh_of(x=2), layouts=P("x"))
    tree = plan.load()
    assert_decodes_to(tree["w1"], np.stack([weight.reshape(2, 2, -1, 192)[:, 1].reshape(-1, 192).T] * 2))
    plan.export(tree, tmp_path / "out")
    assert stored(tmp_path / "out") == stored(folder)


@pytest.mark.parametrize("name", ["mlx_4bit", "gptq_4bit_ordered"])
def test_a_cut_inside_a_group_gives_the_right_product(name):
    weight, x = (
        np.load(FIXTURES / name / "weight.npy"),
        np.float32(np.random.default_rng(0).normal(size=(3, 192))),
    )
    packed = sx.open(FIXTURES / name)["proj.weight"].T.load(P("x"), mesh_of(x=4))
    np.testing.assert_allclose(jax.jit(sx.matmul)(x, packed), x @ weight.T, atol=1e-4)


def test_a_cut_inside_a_word_is_refused_with_the_counts_that_work():
    like = kernel_like(np.empty((12, 192)))
    with pytest.raises(errors.LayoutError, match=r"kernel.*steps of 32.*\[1, 2, 3, 6\]"):
        sx.plan(like, FIXTURES / "mlx_3bit", TURNED, mesh=mesh_of(x=4), layouts=P("x"))


@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_fp8_keeps_each_blocks_scale_in_partial_blocks_too(tmp_path, spec):
    codes = np.random.default_rng(0).normal(size=(320, 192)).astype(jnp.float8_e4m3fn)
    scales = np.float32([[1, 2], [3, 5], [7, 11]])
    weight = codes.astype(np.float32) * np.kron(scales, np.ones((128, 128), np.float32))[:320, :192]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    source = {"proj.weight": codes, "proj.weight_scale_inv": scales}
    with pytest.warns(errors.ShardaxWarning, match="only the weights"):
        plan = sx.plan(
            kernel_like(weight), sx.open(source, format=settings), TURNED, mesh=mesh_of(x=4), layouts=spec
        )
    tree = plan.load()
    np.testing.assert_allclose(sx.matmul(np.eye(192, dtype=np.float32), tree["kernel"]), weight.T, rtol=1e-6)
    plan.export(tree, tmp_path)
    assert stored(tmp_path)["proj.weight_scale_inv"]["data"] == scales.tobytes()


def test_compressed_tensors_honours_a_shuffled_group_index():
    tensors, settings, weight = case("ct_int4")
    groups = np.random.default_rng(0).permutation(np.arange(192, dtype=np.int32) // 64)
    scales = tensors["proj.weight_scale"]
    view = sx.open(tensors | {"proj.weight_g_idx": groups}, format=settings)["proj.weight"]
    assert_decodes_to(view.load(), weight / np.repeat(scales, 64, 1) * scales[:, groups])


def test_overrides_apply_under_another_prefix_and_dense_layers_stay_dense():
    (four, settings, _), (six, override, weight) = case("mlx_4bit"), case("mlx_6bit")
    tensors = {key.replace("proj", "model.layers.0.up"): value for key, value in four.items()}
    tensors |= {key.replace("proj", "model.layers.1.up"): value for key, value in six.items()}
    tensors["model.layers.2.up.weight"] = weight
    overrides = {"language_model.model.layers.1.up": override, "language_model.model.layers.2.up": False}
    checkpoint = sx.open(tensors, config={"quantization": settings | overrides})
    formats = [checkpoint[f"model.layers.{i}.up.weight"].format for i in range(3)]
    assert formats == [sx.Affine(4, 64), sx.Affine(6, 32), None] and len(checkpoint) == 3
    assert_decodes_to(checkpoint["model.layers.1.up.weight"].load(), weight)
    with pytest.raises(errors.FormatError, match="model.layers.1.up"):
        sx.open(tensors, config={"quantization": settings})


def test_without_a_config_nothing_is_guessed(tmp_path):
    shutil.copy(FIXTURES / "mlx_4bit/model.safetensors", tmp_path)
    weight = np.load(FIXTURES / "mlx_4bit/weight.npy")
    with pytest.raises(errors.MismatchError, match="pass `format=`"):
        sx.plan(kernel_like(weight), tmp_path, TURNED)
    assert_decodes_to(sx.open(tmp_path, format=sx.Affine(4, 64))["proj.weight"].load(), weight)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mlx_4bit", {"quant_method": "aqlm"}, "'aqlm', which shardax does not read"),
        ("mlx_4bit", {"mode": "int9"}, "'mode' is 'int9'"),
        ("mlx_4bit", {"bits": 8}, "proj"),
        ("mlx_4bit", {"bits": "4"}, "'bits' is '4'"),
        ("mlx_4bit", {"group_size": 32}, r"'proj.scales'.*\[12, 6\], but it is bfloat16 \[12, 3\]"),
        ("mlx_4bit", {"proj": False}, "not quantized"),
        ("awq", {"version": "gemv"}, "'version' is 'gemv'"),
        ("gptq_8bit", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq_8bit", {"bits": 4}, "proj.scales"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "'fp4'"),
        ("ct_int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (
            "ct_int4",
            {"config_groups": {"g": {"targets": ["re:other"]}}},
            "none of `config_groups` targets it",
        ),
    ],
)
def test_a_config_that_is_unknown_or_contradicts_the_headers_is_refused(name, change, message):
    tensors, settings, _ = case(name)
    with pytest.raises(errors.FormatError, match=message):
        sx.open(tensors, format=settings | change)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ct_int4_zeros", "proj.weight_zero_point"),
        ("ct_fp8_channel", "proj.weight_scale"),
        ("ct_nvfp4", "proj.weight_global_scale"),
        ("gptq_4bit_ordered", "proj.g_idx"),
        ("mlx_4bit", "proj.biases"),
        ("nf4_nested", "proj.weight.nested_absmax"),
    ],
)
def test_a_missing_part_is_named(name, key):
    tensors, settings, _ = case(name)
    del tensors[key]
    with pytest.raises(errors.FormatError, match=f"needs '{key}'"):
        sx.open(tensors, format=settings)


@pytest.mark.parametrize(
    ("name", "key", "damage"),
    [
        ("gptq_8bit", "proj.g_idx", lambda groups: groups[::-1]),
        ("gptq_4bit_ordered", "proj.g_idx", lambda groups: groups // 2),
        ("ct_int4", "proj.weight_shape", lambda shape: shape - [0, 1]),
        ("nf4", "proj.weight.quant_map", lambda table: -table),
    ],
)
def test_a_small_tensor_that_contradicts_the_config_stops_the_load(name, key, damage):
    tensors, settings, _ = case(name)
    view = sx.open(tensors | {key: damage(tensors[key])}, format=settings)["proj.weight"]
    with pytest.raises(errors.FormatError, match=key):
        view.load()


def test_a_packed_weight_is_requantized_only_when_asked():
    weight = np.load(FIXTURES / "awq/weight.npy")
    plan = sx.plan(kernel_like(weight), FIXTURES / "awq", TURNED, quantize=sx.Int8())
    assert plan["kernel"].format == sx.Int8() and plan["kernel"].lossy
    np.testing.assert_allclose(dense(plan.load()["kernel"]), weight.T, atol=np.abs(weight).max() / 200)


@pytest.mark.parametrize(
    ("format", "method"), [(sx.Affine(3, 32), None), (sx.MXFP4(), None), (sx.Int8(), "compressed-tensors")]
)
def test_a_weight_that_was_quantized_here_is_exported_in_a_published_scheme(tmp_path, format, method):
    weight = np.load(FIXTURES / "awq/weight.npy")
    plan = sx.plan(kernel_like(weight), {"proj.weight": weight}, TURNED)
    tree = sx.shard(sx.quantize(plan.load(), format), sx.Flat("x"), mesh=mesh_of(x=5))
    plan.export(tree, tmp_path)
    exported = sx.open(tmp_path)
    assert exported.config["quantization_config"].get("quant_method") == method
    np.testing.assert_array_equal(dense(exported["proj.weight"].T.load()), dense(tree["kernel"]))


@pytest.mark.parametrize("name", ["mlx_3bit", "awq", "gptq_4bit_ordered"])
def test_settings_from_outside_the_config_are_exported_in_it(tmp_path, name):
    tensors, settings, weight = case(name)
    sx.export(sx.open(tensors, format=settings), tmp_path)
    assert_decodes_to(sx.open(tmp_path)["proj.weight"].load(), weight)


def test_packed_weights_can_be_renamed_and_mixed(tmp_path):
    names = ("mlx_3bit", "mlx_4bit")
    sx.export({f"{name}.weight": sx.open(FIXTURES / name)["proj.weight"] for name in names}, tmp_path)
    for name in names:
        assert_decodes_to(sx.open(tmp_path)[f"{name}.weight"].load(), case(name)[2])


@pytest.mark.parametrize("storage", ["bfloat16", "float32"])
def test_nf4_codes_that_are_stored_as_floats_load_and_are_exported_bit_for_bit(tmp_path, storage):
    tensors, settings, weight = case("nf4")
    codes = tensors["proj.weight"].reshape(-1).view(jnp.dtype(storage))
    assert np.isnan(codes.astype(np.float32)).any()  # whose bits a cast would change
    config = {"quantization_config": settings | {"bnb_4bit_quant_storage": storage}}
    folder = saved(tmp_path / "in", tensors | {"proj.weight": codes[:, None]}, config=config)
    plan = sx.plan(kernel_like(weight), folder, TURNED, mesh=mesh_of(x=2), layouts=P("x"))
    tree = plan.load()
    assert_decodes_to(tree["kernel"], weight.T)
    plan.export(tree, tmp_path / "out")
    assert stored(tmp_path / "out") == stored(folder)
