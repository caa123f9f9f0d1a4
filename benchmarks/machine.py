"""The kind of CPU, on which the ratios to PyTorch and llama.cpp depend."""

import os
import platform

import numpy as np


def cpu_kind():
    """Such as "2 x86_64 cores with X86_V3", which is AVX2. X86_V4 is AVX-512."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    found = extensions["baseline"] + extensions.get("found", [])
    return f"{os.cpu_count()} {platform.machine()} cores with {', '.join(found)}"
