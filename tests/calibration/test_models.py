"""Calibrating whole models: built-in ones in any layout, and users' own."""

import collections
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import shardax as sx
from shardax.calibration import stages
from shardax.calibration.devices import Devices
from shardax.calibration.rows import batches_of, decoder_rows
from shardax.errors import ConfigError, FormatError, QuantizationError, ShapeMismatchError
from shardax.layouts.host_memory import on_host
from shardax.layouts.trees import flatten
from tests.calibration.small import LLAMA, MIXTRAL, correlated, decoder, error, llama, tokens
from tests.cli.test_commands import run
from tests.meshes import mesh_of
from tests.models import tiny
from tests.models.test_gguf_export import TEXT, byte_level, tensors_of, with_tokenizer
from tests.nn.custom import Custom, normal
from tests.processes import run_processes

ALL = {"*": sx.Int4(32)}
HELD_OUT = tokens(8, seed=1)


@functools.cache
def calibrated_llama():
    return sx.quantize(llama(), ALL, calibration=tokens(32))


def shapes_of(model):
    return jax.tree.structure(model), [(array.shape, array.dtype) for array in jax.tree.leaves(model)]


def gain(dense, formats, rows, held_out):
    packed = sx.quantize(dense, formats, calibration=rows)
    return error(packed, dense, held_out) / error(sx.quantize(dense, formats), dense, held_out)


def agreement(a, b):
    """The share of words that are the same."""
    pairs = zip(*(flatten(sx.unshard(model))[0] for model in (a, b)), strict=True)
    same = [
        np.ravel(np.asarray(x.value.words) == np.asarray(y.value.words))
        for x, y in pairs
        if hasattr(x.value, "words")
    ]
    return np.concatenate(same).mean()


@pytest.mark.slow
def test_a_tied_decoder_gains_and_has_the_form_that_it_has_without_calibration():
    nearest = sx.quantize(llama(), ALL)
    assert shapes_of(calibrated_llama()) == shapes_of(nearest)
    assert error(calibrated_llama(), llama(), HELD_OUT) < 0.7 * error(nearest, llama(), HELD_OUT)


@pytest.mark.slow
def test_a_checkpoint_is_calibrated_as_it_is_read_and_reports_its_progress(tmp_path):
    sx.save_pretrained(llama(), tmp_path)
    source = sx.open(tmp_path)
    reports = []
    model = sx.load_pretrained(
        source,
        quantize=ALL,
        calibration=tokens(32),
        progress=lambda done, path: reports.append((done, source.bytes_read)),
    )
    assert agreement(model, calibrated_llama()) == 1
    done, read = zip(*reports, strict=True)
    total = sum(view.size * 4 for view in source.values() if view.ndim == 2)
    assert (len(done), done[-1]) == (15, total)
    assert read[0] < total / 3


@pytest.mark.parametrize(
    ("layouts", "explicit"),
    [
        pytest.param(sx.Flat("fsdp", within=sx.Axes(mlp="tp", heads="tp")), True, marks=pytest.mark.slow),
        pytest.param(sx.InMemory("host", sx.Ragged("fsdp", (1, 2))), False, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_the_layouts_stay_and_change_nothing(layouts, explicit, monkeypatch):
    monkeypatch.setattr(Devices, "to_host", lambda _, arrays: jax.tree.map(on_host, arrays))  # as on a GPU
    mesh = mesh_of(explicit, fsdp=2, tp=2)
    dense = sx.shard(llama(), layouts, mesh=mesh)
    with jax.set_mesh(mesh):
        packed = sx.quantize(dense, ALL, calibration=tokens(32))
    for ours, theirs in zip(jax.tree.leaves(packed), jax.tree.leaves(sx.quantize(dense, ALL)), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    assert agreement(packed, calibrated_llama()) > 0.9


def in_two_processes(folder):
    dense = sx.shard(llama(), sx.Flat("fsdp"), mesh=mesh_of(fsdp=jax.device_count()))
    packed = sx.quantize(dense, ALL, calibration=tokens(32))
    sx.save_pretrained(packed, f"{folder}/model.gguf")
    return sx.quality(dense, packed, HELD_OUT).kl


@pytest.mark.slow
@pytest.mark.extended
def test_two_processes_calibrate_score_and_write_gguf_together(tmp_path):
    first, second = run_processes(in_two_processes, tmp_path, timeout=800)
    assert first == second == pytest.approx(sx.quality(llama(), calibrated_llama(), HELD_OUT).kl, rel=0.1)
    assert agreement(sx.load_pretrained(tmp_path / "model.gguf"), calibrated_llama()) > 0.9


@pytest.mark.slow
def test_experts_gain_and_one_that_no_token_reaches_is_no_worse_than_nearest(monkeypatch):
    monkeypatch.setattr(stages, "_CPU_BLOCK", 2 * 64**2)  # so that the wider experts come two at a time
    dense = decoder(MIXTRAL)
    # Three equal scores and a zero: the first two win or the zero and the first, but never the third.
    router = dense.layers[0].mlp.gate.kernel
    router[...] = router[...][:, :1] * np.array([1, 1, 1, 0])
    formats = {"*.experts.*": sx.Int4(32)}
    packed = sx.quantize(dense, formats, calibration=tokens(1))
    for name in ("up_proj", "down_proj"):
        weights = [
            getattr(model.layers[0].mlp.experts, name).kernel[...][2]
            for model in (packed, sx.quantize(dense, formats), dense)
        ]
        assert np.square(weights[0] - weights[2]).sum() < 2 * np.square(weights[1] - weights[2]).sum()
    assert gain(decoder(MIXTRAL), formats, tokens(32), HELD_OUT) < 0.6


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_moe_vl", "gpt_oss", "deepseek_v3", "phi3"])
def test_other_families_gain(name):
    dense = decoder(tiny.config_of(name) | {"dtype": "float32"})
    rows = tokens(64) % dense.architecture.vocab
    held_out = tokens(128, seed=1) % dense.architecture.vocab  # on 8 rows, a few tokens decide the error
    assert gain(dense, {"*": sx.Int4(8)}, rows, held_out) < 0.7


@pytest.mark.slow
def test_custom_modules_gain():
    assert gain(Custom(), sx.Int4(32), tokens(32) % 12, HELD_OUT % 12) < 0.4


class Scanned(nnx.Module):
    """Stacked layers, dropout, a weight that is stored as PyTorch stores it, and two arguments."""

    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 3)
        )
        self.dropout = nnx.Dropout(0.9, rngs=nnx.Rngs(0))
        self.out = nnx.Param(normal(5, 32))

    def __call__(self, x, gain=1.0):
        x = nnx.scan(lambda x, layer: x + jnp.tanh(layer(x)), out_axes=nnx.Carry)(
            self.dropout(x), self.layers
        )
        return gain * x @ self.out[...].T


@pytest.mark.slow
def test_a_scanned_model_gains_and_its_guessed_axes_give_way_to_those_seen(tmp_path):
    dense = Scanned()
    packed = sx.quantize(
        dense, sx.Int4(32), calibration={"x": correlated(256, 32), "gain": np.ones((256, 1))}
    )
    assert packed.out.get_value().transposed
    assert not packed.dropout.deterministic
    for model in (dense, packed):
        model.eval()
    nearest = sx.quantize(dense, {"layers": sx.Int4(32)})
    held_out = correlated(64, 32, seed=1)
    assert error(packed, dense, held_out) < 0.6 * error(nearest, dense, held_out)
    sx.save(tmp_path, packed)
    np.testing.assert_array_equal(
        sx.restore(tmp_path, dense, change_trainability=True)(held_out), packed(held_out)
    )


@pytest.mark.slow
def test_linen_variables_gain_and_what_is_packed_or_unused_is_not_calibrated():
    net = linen.Sequential([linen.Dense(32), jnp.tanh, linen.Dense(32), jnp.tanh, linen.Dense(4)])
    rows = correlated(256, 32)
    dense = net.init(jax.random.key(0), rows)
    dense["params"]["spare"] = {"kernel": normal(32, 2)}
    nearest = sx.quantize(dense, sx.Int4(32))
    partly = sx.quantize(dense, {"*.layers_2": sx.Int4(32)})
    packed = sx.quantize(partly, sx.Int4(32), calibration=rows, run=net.apply)
    for name in ("layers_2", "spare"):
        np.testing.assert_array_equal(
            packed["params"][name]["kernel"].words, nearest["params"][name]["kernel"].words
        )
    errors = [
        np.square(net.apply(variables, rows) - net.apply(dense, rows)).sum()
        for variables in (packed, nearest)
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.slow
def test_mixed_gives_the_bits_to_the_weight_that_matters():
    def run(weights, x):
        return x @ weights["loud"] + 0.01 * (x @ weights["quiet"])

    dense = {"loud": normal(64, 16), "quiet": normal(64, 16, seed=1)}
    formats = [sx.Integer(bits, 32) for bits in (2, 4, 6)] + [sx.Int4(128)]  # the last divides no inputs
    packed = sx.quantize(dense, {"*": sx.Mixed(5, formats)}, calibration=correlated(256, 64), run=run)
    assert (packed["loud"].format.bits, packed["quiet"].format.bits) == (6, 2)
    with pytest.raises(QuantizationError, match=r"smallest formats take 3\.00"):
        sx.quantize(dense, {"*": sx.Mixed(2.5, formats)}, calibration=correlated(256, 64), run=run)


@pytest.mark.slow
def test_the_report_has_numpys_figures_and_prices_each_weight_as_it_costs_alone():
    dense = llama()
    packed = sx.quantize(dense, {"layers.1.mlp.up_proj": sx.Affine(6, 32), "*": sx.Int8()})
    rows = tokens(64, seed=1)
    report = sx.quality(dense, packed, rows)

    def log_probs(model):
        return np.asarray(jax.nn.log_softmax(sx.dequantize(model)(rows)), np.float64)[:, :-1]

    wanted = log_probs(dense)
    found = log_probs(packed)
    assert report.kl == pytest.approx((np.exp(wanted) * (wanted - found)).sum(-1).mean(), rel=1e-2)
    assert report.perplexity == pytest.approx(
        np.exp(-np.take_along_axis(found, rows[:, 1:, None], -1).mean()), rel=1e-4
    )
    assert report.top_token_agreement == pytest.approx((wanted.argmax(-1) == found.argmax(-1)).mean())
    for path, format in {
        "layers.1.mlp.up_proj.kernel": sx.Affine(6, 32),
        "embed_tokens.embedding": sx.Int8(),
    }.items():
        alone = log_probs(sx.quantize(dense, {path: format}))
        assert 0.4 < report.weights[path].kl / (np.exp(wanted) * (wanted - alone)).sum(-1).mean() < 2.5
    assert list(report.weights.values()) == sorted(report.weights.values(), key=lambda weight: -weight.kl)
    assert "layers.{0-1}.mlp.up_proj.kernel" in repr(report)
    assert report._repr_html_().startswith("<svg")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("--quantize", "iq4", "--calibration", "text"),
        pytest.param(("--bits", 6, "--calibration", "self"), marks=pytest.mark.extended),
    ],
    ids=["text", "self"],
)
def test_the_command_line_calibrates_writes_gguf_and_reports(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_tokenizer(LLAMA | {"num_hidden_layers": 1}, byte_level(), tmp_path / "dense")
    (tmp_path / "text").write_text(TEXT * 20, encoding="utf-8-sig", newline="\r\n")
    run("convert", "dense", "model.gguf", *options)
    assert "--force" in run("convert", "dense", "model.gguf", *options, status=2)
    report = json.loads(run("quality", "dense", "model.gguf", "text", "--json", "--picture", "report.svg"))
    assert len(report["weights"]) == 8 and 0 < report["kl"] < 1
    assert "embed_tokens.embedding" in (tmp_path / "report.svg").read_text()


def test_a_picture_is_written_only_to_an_svg_file(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(TEXT)
    assert "does not end in .svg" in run("quality", "dense", "packed", text, "--picture", text, status=2)


def test_eight_bits_in_a_gguf_file_are_q8_0(tmp_path):
    sx.save_pretrained(llama(), tmp_path / "dense")
    arguments = ("convert", tmp_path / "dense", tmp_path / "model.gguf")
    assert "give --quantize" in run(*arguments, "--calibration", "self", status=2)
    run(*arguments, "--quantize", "8bit")
    assert tensors_of(tmp_path / "model.gguf")["blk.0.ffn_up.weight"][0].name == "Q8_0"


def test_a_conversion_that_could_not_be_saved_is_refused_before_it_calibrates(tmp_path):
    sx.save_pretrained(llama(), tmp_path / "dense")
    for name, format, message in [("out", "iq4", "ends in .gguf"), ("out.gguf", "fp8", "no GGUF type")]:
        assert message in run(
            "convert",
            tmp_path / "dense",
            tmp_path / name,
            "--quantize",
            format,
            "--calibration",
            "absent",
            status=2,
        )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("absent.txt", "absent.txt cannot be read"),
        ([[1, 2], [3]], "differ in length"),
        (["some", "text"], "Tokenize text first"),
        (np.zeros((0, 4), int), "same number of rows"),
        (np.arange(4), r"integer tokens \[rows, time\]"),
        (np.full((2, 4), 64), "Token 64 is outside"),
        ((np.full((2, 4), 64),), "Token 64 is outside"),
        ({"tokens": np.full((2, 4), 64)}, "Token 64 is outside"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}, "leaves 0 tokens"),
        (np.full((2, 4), 1 << 32), "Token 4294967296 is outside"),
        pytest.param("The text itself. " * 100, "Give the path of a text file", id="prose"),
        ({"input_ids": tokens(2), "labels": tokens(2)}, "not the arguments of Decoder.*labels"),
        ((tokens(2), tokens(2)), "not the arguments of Decoder"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(ConfigError, match=message):
        sx.quantize(llama(), ALL, calibration=rows)


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [((512, 4096), np.float32, 256), ((8, 160_000), np.float32, 4), ((8, 512), np.int32, 2)],
    ids=["features", "sound", "tokens"],
)
def test_a_batch_holds_about_a_thousand_tokens(shape, dtype, size):
    assert {len(batch) for batch in batches_of(np.zeros(shape, dtype), Devices(None))} == {size}


@pytest.mark.parametrize("name", ["tokens", "input_ids"])
def test_padding_is_left_out_of_the_rows(name):
    padded = {name: [[1, 2, 3, 4], [-100, -100, 5, 6]], "attention_mask": [[1, 1, 1, 1], [0, 0, 1, 1]]}
    rows = decoder_rows(collections.UserDict(padded), llama())  # as a tokenizer returns them
    assert rows["tokens"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert rows["attention_mask"].all()


@pytest.mark.slow
@pytest.mark.extended
def test_padded_rows_give_the_model_that_their_tokens_give():
    mask = np.tile(np.arange(32) % 2, (32, 1))
    padded = {"input_ids": np.where(mask, tokens(32).repeat(2, axis=1), 0), "attention_mask": mask}
    assert agreement(sx.quantize(llama(), ALL, calibration=padded), calibrated_llama()) > 0.99


def test_rows_that_cannot_be_applied_are_refused():
    kernel = np.ones((64, 8), np.float32)
    with pytest.raises(ConfigError, match=r"\[rows, 64\], but .* \(4, 32\)"):
        sx.quantize(kernel, sx.Int4(32), calibration=np.ones((4, 32)))
    with pytest.raises(ConfigError, match="A dict cannot be called"):
        sx.quantize({"kernel": kernel}, sx.Int4(32), calibration=np.ones((4, 64)))


def test_a_report_refuses_models_with_different_vocabularies():
    packed = sx.quantize(decoder(LLAMA | {"vocab_size": 96}), sx.Int4(32))
    with pytest.raises(ShapeMismatchError, match="vocabulary of 64, and the packed one of 96"):
        sx.quality(llama(), packed, HELD_OUT)


def test_what_needs_calibration_or_real_weights_says_so():
    with pytest.raises(QuantizationError, match="needs `calibration=`"):
        sx.quantize(llama(), sx.Mixed(4.5))
    with pytest.raises(QuantizationError, match="needs real weights"):
        sx.quantize(sx.models.abstract(LLAMA), ALL, calibration=tokens(1))
    with pytest.raises(FormatError, match="bits of Mixed"):
        sx.Mixed("4")
    with pytest.raises(QuantizationError, match="Pass that first"):
        sx.quality(sx.quantize(llama(), ALL), llama(), HELD_OUT)
