from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import numpy as np
import optax
import pytest
import treescope
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.files import numbered, saved
from tests.meshes import mesh_of

HOSTILE = "<script>alert(1)</script>\x1b[2J"


def tags(markup):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.add(tag)
    parser.feed(markup)
    return found


def rows(figure):
    return [line.split() for line in figure.text.splitlines()[2:]]


def test_a_hundred_thousand_tensors_fold_into_one_row():
    shape = jax.ShapeDtypeStruct((2, 3), np.float32)
    view = sx.open({"w": shape})["w"]
    checkpoint = sx.open({f"layers.{i}.experts.{e}.w": view for i in range(200) for e in range(500)})
    assert rows(sx.show(checkpoint)) == [
        ["layers.{0-199}.experts.{0-499}.w", "100000", "[2,", "3]", "float32", "2.40", "MB"]
    ]


def test_layers_that_differ_are_not_folded_together():
    checkpoint = sx.open({f"{i}.w": numbered(1 if i % 4 < 3 else 2) for i in range(8)})
    assert [row[0] for row in rows(sx.show(checkpoint))] == ["{0-2,4-6}.w", "{3,7}.w"]


def test_everything_shows_without_reading_and_names_stay_text(tmp_path):
    tensors = {f"{HOSTILE}.kernel": numbered(64, 4), "spare" + HOSTILE: numbered(1)}
    checkpoint = sx.open(saved(tmp_path, tensors, config={"model_type": HOSTILE}))
    tree = {HOSTILE: {"kernel": numbered(64, 4)}}
    plan = sx.plan(
        tree, checkpoint, ignore="spare*", mesh=mesh_of(x=3), layouts=sx.Flat("x"), quantize=sx.Int8()
    )
    values = [
        checkpoint,
        checkpoint[f"{HOSTILE}.kernel"].T,
        plan,
        plan[f"{HOSTILE}.kernel"],
        sx.Axes(**{HOSTILE: "x"}),
    ]
    figures = [
        *map(sx.show, [*values, tree]),
        sx.display.quantization_error(tree, sx.quantize(tree, sx.Int8())),
    ]
    for figure in figures:
        assert (
            "&lt;script&gt;" in figure.html
            and figure.html.count("<script") == figure.html.count("<script>(() =>")
            and "\x1b" not in figure.text
        )
    assert all(value._repr_html_() == sx.show(value).html for value in values)
    assert checkpoint.bytes_read == 0


@pytest.mark.parametrize(
    "layout",
    [
        sx.Flat(("a", "b"), keep=1),
        sx.Ragged("x", (2, 0, 1), "row", within=P(None, "tp")),
        sx.Flat("x", within=sx.Axes(mlp="tp")),
    ],
)
def test_a_layout_shows_by_itself(layout):
    assert repr(layout) in sx.show(layout).text and tags(layout._repr_html_()) & {"svg", "table"}


def test_treescope_shows_the_parts_of_flat_and_packed_arrays():
    packed = sx.shard(sx.quantize(numbered(64, 4), sx.Affine()), sx.Flat("x"), mesh=mesh_of(x=3))
    text = treescope.render_to_text(packed)
    assert "Affine(bits=4" in text and "words=FlatArray" in text and "shape=(8, 4)" in text
    assert "5.00 bits for each value" in sx.show(packed).text


@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 3, 4), (0, 2)])
def test_the_picture_of_shards_paints_every_element_once(shape):
    ragged = sx.shard(numbered(*shape), sx.Ragged("x", (2, 0, 1)), mesh=mesh_of(x=3))
    figure = sx.display.shards(ragged)
    boxes = [r for r in ElementTree.fromstring(figure.html) if r.tag.endswith("rect") and len(r)]
    area = sum((float(r.get("width")) + 1) * (float(r.get("height")) + 1) for r in boxes)
    assert area == pytest.approx(34**2 * np.prod(shape))
    assert sum(int(row[1]) for row in rows(figure)) == np.prod(shape)


def test_moves_lists_the_overlaps():
    flat = sx.shard(numbered(3, 4), sx.Flat("x"), mesh=mesh_of(x=4))
    figure = sx.display.moves(flat, sx.Ragged("x", (1, 2)), AbstractMesh((2,), ("x",)))
    assert rows(figure) == [
        ["0", "0", "3"],
        ["1", "0", "1"],
        ["1", "1", "2"],
        ["2", "1", "3"],
        ["3", "1", "3"],
    ]


def test_memory_adds_up_to_what_the_devices_hold():
    model = sx.shard(nnx.Linear(7, 1, use_bias=False, rngs=nnx.Rngs(0)), sx.Flat("x"), mesh=mesh_of(x=3))
    optimizer = sx.shard(nnx.Optimizer(model, optax.sgd(1.0, momentum=0.9), wrt=nnx.Param), sx.Flat("x"))
    found = [row[1::2] for row in rows(sx.display.memory(model, optimizer))]
    assert found == [["12", "12", "16", "0"]] * 2 + [["4", "4", "8", "24"]]


def test_memory_counts_gradients_only_for_what_the_optimizer_updates():
    def gradients(*trees):
        return rows(sx.display.memory(*trees))[0][3]

    model = sx.nn.add_lora(nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0))), "*", rank=1, rngs=nnx.Rngs(0))
    for tx in (optax.sgd(1.0), optax.adam(1.0)):
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
        assert gradients(model, optimizer) == gradients({"model": model, "optimizer": optimizer}) == "48"
    params = {"base": numbered(9), "head": numbered(2)}
    partly = optax.partition(
        {"base": optax.set_to_zero(), "head": optax.adam(1.0)}, {name: name for name in params}
    )
    assert (gradients(params, partly.init(params)), gradients(params)) == ("8", "0")


def test_memory_takes_a_plan_and_lists_the_host_apart():
    tree, layouts = {"a": numbered(7), "b": numbered(6)}, {"b": sx.InMemory("host"), "*": sx.Flat("x")}
    figure = sx.display.memory(sx.plan(tree, tree, mesh=AbstractMesh((3,), ("x",)), layouts=layouts))
    assert "3 device(s): at most 12 B, and 8 B on its host" in figure.text
    assert [row[1::2] for row in rows(figure)] == [["12", "0", "0", "0"]] * 2 + [["4", "0", "0", "8"]]


def test_the_quantization_error_is_numpys():
    kernel = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
    packed = sx.quantize(kernel, sx.MXFP4())
    expected = np.linalg.norm(sx.dequantize(packed) - kernel) / np.linalg.norm(kernel)
    assert rows(sx.display.quantization_error({"w": kernel}, {"w": packed})) == [["w", f"{expected:.1%}"]]


def test_only_a_packed_weight_has_a_format_and_its_picture_says_that_it_shows_words():
    dense = jax.numpy.ones((64, 2))
    assert "format" not in str(sx.show({"dense": dense})).lower()
    assert str(sx.display.shards(sx.quantize(dense, sx.Affine()))).startswith("words [8, 2]")


def test_host_memory_is_not_counted_as_a_devices(tmp_path):
    like = {"far": jax.ShapeDtypeStruct((5, 7), np.float32), "near": jax.ShapeDtypeStruct((5, 7), np.float32)}
    plan = sx.plan(
        like,
        saved(tmp_path, {key: numbered(5, 7) for key in like}),
        mesh=AbstractMesh((4,), ("fsdp",)),
        layouts={"far": sx.InMemory("host", sx.Flat("fsdp")), "*": sx.Flat("fsdp")},
    )
    assert plan.device_bytes == (36,) * 4 and plan.padding_bytes == (0, 0, 0, 4)
    for figure in (sx.show(plan), sx.show(plan.abstract())):
        assert "36 B on its host" in figure.text and "72 B" not in figure.text
        assert ["host" in row for row in rows(figure)[:2]] == [True, False]


def test_what_holds_no_arrays_is_not_drawn_as_zero_bytes(tmp_path):
    checkpoint = sx.open(saved(tmp_path, {"w": numbered(2)}))
    with pytest.raises(sx.errors.ConfigError, match=r"sx\.open"):
        sx.show(tmp_path)
    with pytest.raises(sx.errors.ConfigError, match=r"sx\.plan"):
        sx.display.memory(checkpoint)
    with pytest.raises(sx.errors.ConfigError, match=r"nnx\.Optimizer"):
        sx.display.memory({"w": numbered(2)}, optax.adam(1e-3))
