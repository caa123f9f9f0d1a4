import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardax as sx
from shardax.errors import BackendError, ConfigError, ShardaxWarning
from shardax.kernels import Choice, dispatch, explain, mesh_product, slower
from shardax.kernels.problems import Device, Problem, Tiles
from shardax.kernels.table import TableRow, write_table
from shardax.kernels.trust.samples import random_packed
from shardax.quant.formats import NF4, NVFP4
from shardax.quant.quantizer import abstract_packed

needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2")
AFFINE = sx.Affine()
TABLES = Path(__file__).parents[1] / "fixtures" / "kernel-tables"


@pytest.fixture
def gpu(monkeypatch):
    def pretend(architecture):
        monkeypatch.setattr(mesh_product, "device_of", lambda *_: Device("gpu", architecture, 132))

    monkeypatch.setattr(slower, "_announced", set())
    return pretend


def operands(rows, shape=(4096, 4096), format=AFFINE, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((rows, shape[-2]), dtype), abstract_packed(shape, jnp.bfloat16, format)


def test_cpu_fuses_few_rows_and_blocks_many():
    assert str(explain(*operands(1))) == "xla (fused): this is a CPU; there are at most 4 rows"
    assert explain(*operands(16)).kernel == "blocked"
    assert explain(*operands(16, (32, 512, 512))).kernel == "fused"
    assert explain(np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)).kernel == "dense"


@needs_pallas
@pytest.mark.parametrize(
    ("architecture", "rows", "dtype", "kernel"),
    [
        (90, 1, jnp.bfloat16, "decode"),
        (90, 16, jnp.float16, "decode"),
        (90, 17, jnp.bfloat16, "prefill"),
        (90, 33, jnp.bfloat16, "hopper"),
        (90, 256, jnp.float32, "decode"),
        (90, 257, jnp.float32, "blocked"),
        (90, 256, jnp.bfloat16, "hopper"),
        (90, 256, jnp.float16, "prefill"),
        (90, 257, jnp.bfloat16, "blocked"),
        (80, 16, jnp.bfloat16, "decode"),
        (120, 1, jnp.bfloat16, "decode"),
        (89, 256, jnp.bfloat16, "prefill"),
        (100, 257, jnp.bfloat16, "blocked"),
        (75, 1, jnp.bfloat16, "fused"),
    ],
)
def test_gpu_kernel_follows_architecture_rows_and_dtype(gpu, architecture, rows, dtype, kernel):
    gpu(architecture)
    assert explain(*operands(rows, dtype=dtype)).kernel == kernel


@needs_pallas
def test_experts_with_many_rows_each_go_to_the_vendors_matmul(gpu):
    gpu(90)
    assert explain(*operands(1024, (8, 512, 512))).kernel == "hopper"
    assert explain(*operands(4096, (8, 512, 512))).kernel == "blocked"


@needs_pallas
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_narrow_layer_is_split_until_it_fills_the_card(gpu, rows):
    gpu(90)
    choice = explain(*operands(rows, (8192, 4096)))
    assert (choice.tiles.splits if choice.kernel == "hopper" else 1) * 4096 // choice.tiles.outputs >= 128
    assert explain(*operands(256, (8192, 28672))).tiles.splits == 1


@needs_pallas
@settings(max_examples=150)
@given(
    st.sampled_from([80, 86, 90, 120]),
    st.sampled_from([AFFINE, sx.Affine(8, 4), sx.Int8(), NVFP4(), NF4()]),
    st.sampled_from([jnp.bfloat16, jnp.float32]),
    st.integers(1, 256),
    st.sampled_from([8, 64, 2880, 28672]),
    st.sampled_from([1, 72, 4096, 49155]),
    st.sampled_from([0, 8, 256]),
)
def test_up_to_256_rows_always_get_a_kernel_that_fits(
    architecture, format, dtype, rows, inputs, outputs, experts
):
    size, device = math.gcd(inputs, format.group_size or inputs), Device("gpu", architecture, 100)
    problem = Problem(rows, inputs, outputs, np.dtype(dtype), device, format, size, experts)
    choice = dispatch.choose(problem, None)
    assert choice.implementation == "pallas"
    assert dispatch.choose(problem, choice) == choice  # which checks the tiles and their shared memory


@pytest.mark.parametrize(
    ("implementation", "message"),
    [
        ("pallas", "NVIDIA.*not a CPU"),
        ("triton", "one of"),
        (Choice("xla", "dense"), "no such kernel"),
        (Choice("interpret", "decode", Tiles(3, 64, 128)), "rows in"),
    ],
)
def test_back_end_that_cannot_run_is_an_error(implementation, message):
    with pytest.raises(BackendError, match=message):
        sx.matmul(np.ones((1, 64), np.float32), random_packed((64, 8), AFFINE), implementation=implementation)


@needs_pallas
def test_pallas_is_never_replaced_when_asked_for(gpu):
    gpu(80)
    assert explain(*operands(500), implementation="pallas").kernel == "prefill"
    assert explain(*operands(500, dtype=jnp.float32), implementation="pallas").kernel == "decode"
    with pytest.raises(BackendError, match=r"not Affine\(bits=3"):
        explain(*operands(1, format=sx.Affine(3, 64)), implementation="pallas")


@pytest.mark.parametrize("device", [Device("gpu", 90, 132), Device("gpu"), Device("tpu")], ids=str)
def test_accelerator_that_has_to_take_xla_says_so_once(gpu, monkeypatch, device):
    monkeypatch.setattr(mesh_product, "device_of", lambda *_: device)
    w = random_packed((64, 8), sx.Affine(3, 32))
    with pytest.warns(ShardaxWarning, match=f"on {device} takes the slower XLA path") as caught:
        for rows in (1, 300):
            sx.matmul(np.ones((rows, 64), np.float32), w)
    assert [warning.filename for warning in caught] == [__file__]


@needs_pallas
def test_tuned_table_goes_before_the_built_in_one(gpu, monkeypatch, tmp_path):
    gpu(90)
    entries = [
        TableRow("hopper", Tiles(16, 128, 128, 7), codes="int4", most_rows=1),
        TableRow("xla", least_rows=512),
    ]
    write_table(tmp_path / "table.json", entries, "H100")
    monkeypatch.setenv("SHARDAX_KERNEL_TABLE", str(tmp_path / "table.json"))
    tuned = explain(*operands(1))
    assert (tuned.kernel, tuned.tiles.stages) == ("hopper", 7)
    assert "measured on H100" in tuned.reason
    assert "built-in table (not measured on a GPU)" in explain(*operands(1, format=sx.Int8())).reason
    assert explain(*operands(512)).implementation == "xla"
    assert explain(*operands(512), implementation="pallas").kernel == "hopper"


@needs_pallas
@pytest.mark.parametrize("version", [1, 2])
def test_stored_table_of_each_version_still_picks_the_kernels(gpu, monkeypatch, version):
    gpu(90)
    monkeypatch.setenv("SHARDAX_KERNEL_TABLE", str(TABLES / f"version-{version}.json"))
    found = [explain(*each) for each in (operands(1), operands(16), operands(300, format=sx.MXFP4()))]
    assert [choice.kernel for choice in found] == ["decode", "hopper", "blocked"]
    assert all(f"version-{version}.json" in choice.reason for choice in found)
    assert ("with earlier kernels" in found[0].reason) == (version == 1)


def table(*entries, version=2):
    return json.dumps({"version": version, "measured_on": None, "entries": entries})


@needs_pallas
def test_entry_that_was_switched_to_xla_may_keep_its_tiles(gpu, monkeypatch, tmp_path):
    gpu(90)
    entry = {"kernel": "xla", "tiles": {"rows": 16, "inputs": 256, "outputs": 128}}
    (tmp_path / "table.json").write_text(table(entry))
    monkeypatch.setenv("SHARDAX_KERNEL_TABLE", str(tmp_path / "table.json"))
    assert explain(*operands(1)) == Choice("xla", "fused")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "list"),
        (table(version=3), "version 3"),
        (table({"kernel": "marlin"}), "kernel must be"),
        (table({"kernel": "decode"}), "lacks 'tiles'"),
        (table({"kernel": "xla", "most_rows": "4"}), "positive integers"),
        (table({"kernel": "hopper", "tiles": {"rows": 256, "inputs": 128, "outputs": 256}}), "rows in"),
        (table({"kernel": "xla", "grouped": "yes"}), "grouped must be"),
    ],
)
@needs_pallas
def test_damaged_table_is_refused_by_name(gpu, monkeypatch, tmp_path, text, message):
    gpu(90)
    if text is not None:
        (tmp_path / "table.json").write_text(text)
    monkeypatch.setenv("SHARDAX_KERNEL_TABLE", str(tmp_path / "table.json"))
    with pytest.raises(ConfigError, match=rf"table\.json.*{message}"):
        explain(*operands(1))


@pytest.mark.slow
def test_importing_the_kernels_does_not_import_pallas():
    script = "import sys, shardax.kernels; assert 'jax.experimental.pallas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
