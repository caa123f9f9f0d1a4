"""Greedy decoding on the CPU against transformers in bfloat16 and llama.cpp in Q4_0.

    SHARDAX_PEERS_PYTHON=... python benchmarks/decoding.py [SmolLM2 | Granite] [--one-core] [-k CONTENDERS]

Each contender runs in a process of its own, so that its peak memory is its own. The first generation
compiles. The figures are medians over the later ones. `make bench` compiles llama.cpp for this CPU.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from itertools import islice, pairwise
from pathlib import Path

from machine import cpu_kind

MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PROMPT, NEW_TOKENS, RUNS = list(range(1000, 1064)), 32, 4
LONG_LIMIT = 10_000


def run_ours(kind, limit, name, prompt, new_tokens, runs, one_core):
    import shardax as sx

    now = time.process_time if one_core else time.perf_counter
    model = sx.load_pretrained(name, quantize=sx.Affine(bits=4, group_size=64) if kind == "4-bit" else None)
    times = []
    for _ in range(runs):
        times.append([now()])
        for _ in islice(sx.models.stream(model, [prompt], limit, stop_tokens=()), new_tokens):
            times[-1].append(now())
    print(json.dumps({"times": times, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))


def measure(command, name, one_core):
    """New tokens a second, prompt tokens a second, the extra seconds of the first run, and peak GB."""
    job = json.dumps([name, PROMPT, NEW_TOKENS, RUNS, one_core])
    done = subprocess.run(
        [*command, job], capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    first, *later = result["times"]
    step = statistics.median(b - a for times in later for a, b in pairwise(times[1:]))
    prompt = statistics.median(times[1] - times[0] for times in later)
    extra = first[-1] - first[0] - statistics.median(times[-1] - times[0] for times in later)
    peak_bytes = result["peak"] * (1 if sys.platform == "darwin" else 1024)
    return 1 / step, len(PROMPT) / prompt, max(extra, 0), peak_bytes / 1e9


def main(labels, only, one_core):
    if "SHARDAX_PEERS_PYTHON" not in os.environ:
        sys.exit("Set SHARDAX_PEERS_PYTHON to a Python that has PyTorch, transformers and llama-cpp-python.")
    peers, ours = os.environ["SHARDAX_PEERS_PYTHON"], [sys.executable, __file__, "--ours"]
    contenders = {
        "transformers bf16": [peers, Path(__file__).with_name("decoding_peer.py")],
        "shardax bf16": [*ours, "bf16", str(NEW_TOKENS)],
        "llama.cpp Q4_0": [peers, Path(__file__).with_name("decoding_llama_cpp.py")],
        "shardax 4-bit": [*ours, "4-bit", str(NEW_TOKENS)],
        f"  limit of {LONG_LIMIT:,}": [*ours, "4-bit", str(LONG_LIMIT)],
    }
    if one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print("On one core, in CPU time, of")
    print(f"{cpu_kind()}. Each ratio is to the last peer above it.")
    print(f"{'':27}{'decode tok/s':>18}{'prompt tok/s':>18}{'compile s':>11}{'peak GB':>9}")
    for label in labels:
        peer = None
        for contender, command in contenders.items():
            if not re.search(only, contender):
                continue
            decode, prompt, compiling, peak = figures = measure(command, MODELS[label], one_core)
            if peer is None or "--ours" not in command:
                peer = figures
            print(
                f"{label:9}{contender:18}{decode:10.1f} ({decode / peer[0]:4.2f}x){prompt:10.0f} "
                f"({prompt / peer[1]:4.2f}x){compiling:11.1f}{peak:9.2f}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ours"]:
        run_ours(sys.argv[2], int(sys.argv[3]), *json.loads(sys.argv[4]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("models", nargs="*", default=list(MODELS), help=f"among {list(MODELS)}")
        parser.add_argument("-k", default="", help="only the contenders that match this regular expression")
        parser.add_argument(
            "--one-core",
            action="store_true",
            help="on one core and in CPU time, which serves on a busy machine",
        )
        options = parser.parse_args()
        main(options.models, options.k, options.one_core)
