"""Size, KL divergence and CPU time of 4-bit models, beside llama.cpp's quantizer and llm-compressor's GPTQ.

All calibrate on the same part of the Python language reference. They are scored on another part of it, and on
Python's licence, which is unlike it. llama.cpp's programs must be on the PATH, and LLM_COMPRESSOR_PYTHON must name a
Python that has llmcompressor. A peer that is missing is left out.
"""

import argparse
import os
import pydoc_data.topics
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import jax
import numpy as np
from machine import cpu_kind

import shardax as sx
from shardax.io.formats import side_files
from shardax.models.tokenizer import tokenizer_of

LENGTH = 512
SCORED_ROWS = 3  # of each text
# The rows that each model is calibrated on.
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 16),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 8),
}
SHARDAX = [sys.executable, "-c", "from shardax.cli.main import main; main()"]


def write_texts(name, rows, folder):
    """Writes the calibration as text and as tokens, and the tokens to score."""
    tokenizer = tokenizer_of(side_files.of(sx.open(name)), name)
    topics = pydoc_data.topics.topics

    def tokens_of(text, count):
        return np.array(tokenizer.encode(" ".join(text.split())).ids[: count * LENGTH], np.int32).reshape(
            count, -1
        )

    calibration = tokens_of(
        " ".join(topics[key] for key in ("compound", "types", "string-methods", "exceptions")), rows
    )
    np.save(folder / "calibration.npy", calibration)
    # With some more, so that it fills as many rows however its ends are cut into tokens.
    (folder / "calibration.txt").write_text(
        tokenizer.decode(calibration.ravel().tolist()) + " and so on" * 8, "utf-8"
    )
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8")
    scored = [tokens_of(text, SCORED_ROWS) for text in (topics["formatstrings"], licence)]
    np.save(folder / "scored.npy", np.concatenate(scored))


def timed(*commands):
    """Runs the commands, and returns their CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for command in commands:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr[-4000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def save_logits(source, rows, file):
    model = sx.load_pretrained(source, dtype=np.float32)
    np.save(file, np.stack([model(row[None])[0] for row in np.load(rows)]))


def logits_of(source, folder, name):
    """Scores in a process of its own, which gives back its memory."""
    timed([sys.executable, __file__, "--logits", source, folder / "scored.npy", folder / name])
    return np.load(folder / name, mmap_mode="r")


def divergences(dense, logits):
    """Returns the mean KL divergence on each text."""
    by_row = []
    for wanted, found in zip(dense, logits, strict=True):
        wanted, found = jax.nn.log_softmax(wanted), jax.nn.log_softmax(found)
        by_row.append(float((np.exp(wanted) * (wanted - found)).sum(axis=-1).mean()))
    return np.reshape(by_row, (-1, SCORED_ROWS)).mean(axis=1)


def jobs_for(name, folder):
    """Returns the commands that make each model, by its label and the path of what they write."""
    text = folder / "calibration.txt"
    convert = [*SHARDAX, "convert", name]
    jobs = {
        ("shardax, IQ4, calibrated", "calibrated.gguf"): [
            [*convert, folder / "calibrated.gguf", "--quantize", "iq4", "--calibration", text, "--force"]
        ],
        ("shardax, IQ4, to nearest", "nearest.gguf"): [
            [*convert, folder / "nearest.gguf", "--quantize", "iq4", "--force"]
        ],
    }
    if shutil.which("llama-quantize"):
        dense, importance = folder / "dense.gguf", folder / "importance.gguf"
        if not dense.exists():
            timed([*convert, dense, "--dtype", "float16"])
        jobs["llama.cpp, IQ4_NL, importance matrix", "llama.gguf"] = [
            ["llama-imatrix", "-m", dense, "-f", text, "-o", importance, "-c", LENGTH, "--no-ppl", "-t", 1],
            ["llama-quantize", "--pure", "--imatrix", importance, dense, folder / "llama.gguf", "IQ4_NL", 1],
        ]
    if "granite" not in name:  # transformers reads its experts only dense
        jobs["shardax, Int4(64), calibrated", "int4"] = [
            [
                *convert,
                folder / "int4",
                "--quantize",
                "int4",
                "--group-size",
                64,
                "--calibration",
                text,
                "--force",
            ]
        ]
    if python := os.environ.get("LLM_COMPRESSOR_PYTHON"):
        peer = Path(__file__).with_name("quantizing_peer.py")
        jobs["llm-compressor, GPTQ, Int4(64)", "gptq"] = [[python, peer, name, folder]]
    return jobs


def compare(name, rows, folder, only):
    folder.mkdir(exist_ok=True)
    write_texts(name, rows, folder)
    kept = folder / "dense.npy"
    dense = np.load(kept, mmap_mode="r") if kept.exists() else logits_of(name, folder, kept.name)
    print(f"\n{name}, calibrated on {rows * LENGTH:,} tokens")
    print(f"{'':40}{'MB':>6}{'KL, reference':>15}{'KL, licence':>13}{'CPU s':>8}")
    for (label, made), commands in jobs_for(name, folder).items():
        if not re.search(only, label):
            continue
        seconds = timed(*commands)
        path = folder / made
        if made == "gptq":  # it scores its own model, and says how long it took before that
            seconds = float((path / "seconds").read_text())
            logits = np.load(path / "logits.npy", mmap_mode="r")
        else:
            logits = logits_of(path, folder, "logits.npy")
        nbytes = sum(
            file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors"))
        )
        same, other = divergences(dense, logits)
        print(f"{label:40}{nbytes / 1e6:6.0f}{same:15.3f}{other:13.3f}{seconds:8.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"among {list(MODELS)}")
    parser.add_argument("-k", default="", help="only the rows that match this regular expression")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models")
    parser.add_argument("--logits", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.logits:
        sys.exit(save_logits(*options.logits))
    print(cpu_kind())
    with tempfile.TemporaryDirectory() as scratch:
        for model in options.models:
            compare(*MODELS[model], Path(options.keep or scratch, model), options.k)
