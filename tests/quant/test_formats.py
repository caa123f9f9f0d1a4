import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import shardax as sx
from shardax.errors import FormatError
from shardax.kernels import Choice
from shardax.kernels.trust.samples import random_packed, relative_error, tolerance
from shardax.quant.formats import FP8, MXFP8, NF4, NVFP4, Format, Integer
from shardax.quant.streams import unpack


@dataclasses.dataclass(frozen=True)
class Powers(Format):
    """Levels that depend on a field, codes that straddle words, a table of scales, and offsets."""

    stored_name = "test-powers"
    bits = 3
    group_size = 32
    scale_levels = tuple(byte / 512 for byte in range(256))
    has_offsets = True
    bases: tuple[float, float] = (1.5, -1.25)

    @property
    def levels(self):
        return [base**power for base in self.bases for power in range(4)]


@pytest.mark.parametrize(
    ("format", "stored"),
    [
        (sx.Affine(3, 32), {"name": "affine", "bits": 3, "group_size": 32}),
        (sx.Int8(), {"name": "integer", "bits": 8, "group_size": None, "symmetric": True}),
        (Integer(4, 128, False), {"name": "integer", "bits": 4, "group_size": 128, "symmetric": False}),
        (sx.MXFP4(), {"name": "mxfp4"}),
        (MXFP8(), {"name": "mxfp8"}),
        (NVFP4(), {"name": "nvfp4"}),
        (FP8(128), {"name": "fp8", "group_size": 128}),
        (NF4(), {"name": "nf4", "group_size": 64}),
        (Powers(), {"name": "test-powers", "bases": [1.5, -1.25]}),
    ],
    ids=str,
)
def test_stored_form_never_changes(format, stored):
    assert json.loads(json.dumps(format.to_json())) == stored
    assert Format.from_json(stored) == format


def test_users_format_is_decoded_multiplied_saved_and_restored(tmp_path):
    w, x = (
        random_packed((64, 5), Powers(), np.float32),
        np.linspace(-1, 2, 128, dtype=np.float32).reshape(2, 64),
    )
    codes = unpack(w.words, 3, 0)
    levels = np.where(codes < 4, 1.5, -1.25) ** (codes % 4)
    exact = levels * np.repeat(w.scales / 512, 32, 0) + np.repeat(w.offsets, 32, 0)
    sx.save(tmp_path, {"w": jax.device_put(w)})
    restored = sx.open(tmp_path)["w"].load()
    assert restored.format == Powers()
    assert relative_error(sx.dequantize(restored), exact) < 1e-6
    for kernel in ("fused", "blocked"):
        y = sx.matmul(x, restored, implementation=Choice("xla", kernel))
        assert relative_error(y, x @ exact) < tolerance(x.dtype)


def test_format_that_does_not_say_how_it_decodes_is_refused():
    class Silent(Format):
        bits, group_size = 4, 32

    class Short(Silent):
        levels = (0, 1, 2)

    parts = random_packed((32, 2), NF4(32)).parts()
    with pytest.raises(FormatError, match="Silent does not say how it decodes"):
        sx.PackedArray(**parts, format=Silent(), dtype=np.float32)
    with pytest.raises(FormatError, match="Silent does not say how it decodes"):
        dataclasses.dataclass(frozen=True)(Silent)()
    with pytest.raises(FormatError, match=r"levels must be 16 numbers, not \(0, 1, 2\)"):
        sx.PackedArray(**parts, format=Short(), dtype=np.float32)


def test_format_cannot_pass_for_another():
    with pytest.raises(FormatError, match="changes the levels of NF4"):
        type("Bent", (NF4,), {"levels": range(16)})
    with pytest.raises(FormatError, match="NF4 has the stored_name 'nf4'"):
        type("Impostor", (Format,), {"stored_name": "nf4"})


def test_format_without_a_stored_name_is_not_saved(tmp_path):
    nameless = type("Nameless", (Format,), {"bits": 2, "group_size": 16, "levels": (0, 1, -1, 0)})
    with pytest.raises(FormatError, match="Nameless cannot be saved"):
        sx.save(tmp_path / "out", {"w": jax.device_put(random_packed((16, 2), nameless()))})


@pytest.mark.parametrize(
    ("stored", "message"),
    [({"name": "q9"}, "'q9' is unknown"), ({}, "None is unknown"), ({"name": "nf4", "bias": 1}, "'bias'")],
)
def test_unknown_stored_format_is_refused(stored, message):
    with pytest.raises(FormatError, match=message):
        Format.from_json(stored)


def test_formats_need_no_jax():
    script = "import sys, shardax.quant.formats; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
