import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import jax
import pytest

TOOLS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")

pytestmark = [
    pytest.mark.sass,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2"),
    pytest.mark.skipif(
        not (importlib.util.find_spec("jax_cuda13_plugin") and (TOOLS / "ptxas").exists()),
        reason="needs jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc and nvidia-cuda-nvdisasm",
    ),
]


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_without_spills_or_integer_conversions(architecture, tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, Path(__file__).with_name("compile_to_sass.py"), str(architecture), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=800, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert reports[-1]["name"] == "split inputs"
    assert sum(bool(report["registers"]) for report in reports) > 0.7 * len(reports)
    for report in reports:
        name, instructions = report["name"], set(report["instructions"])
        assert (report["launches"], report["gathers"], report["spilled_bytes"]) == (1, 0, 0), name
        if not report["registers"]:  # the compiler had this very kernel in its cache
            continue
        assert instructions & {"FFMA", "FFMA2", "HGMMA"}, name
        assert not instructions & {"I2F", "I2FP"}, name
        assert not report["serialized"], name
        if "USETMAXREG" in instructions:  # with fewer to hand over, the warpgroups would wait for ever
            assert report["registers"] == [168], name
    assert any("HGMMA" in report["instructions"] for report in reports) == (architecture == 90)
