"""The speed of training steps on H100s, estimated from their compiled programs and not run.

It prints shardax's best Llama 8B jobs beside a stock JAX Llama and published runs, and then the estimate's error on
jobs like published runs. It needs the `fit` extra. Name jobs to compile only those.
"""

import functools
import sys
from typing import NamedTuple

import jax
import stock_llama
from full_size import LLAMA_8B

import shardax as sx
from shardax.sizing.model_flops import flops_per_token

PEAK = 989e12
LLAMA_2_7B = LLAMA_8B | {"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": 32}
# Llamas with the weights of MPT, whose feed-forward has two matrices of four times the hidden size.
MPT_7B = LLAMA_2_7B | {"vocab_size": 50368, "intermediate_size": 10944, "tie_word_embeddings": True}
MPT_13B = MPT_7B | {"hidden_size": 5120, "intermediate_size": 13632, "num_hidden_layers": 40}
MPT_13B |= {"num_attention_heads": 40, "num_key_value_heads": 40}

fit = functools.partial(sx.sizing.fit, overlap=True, search=False)
BATCH = {"gpus": "8xH100", "rows": 2, "tokens": 8192}
OURS = {
    "bfloat16": functools.partial(fit, LLAMA_8B, recompute="selective", **BATCH),
    "fp8": functools.partial(fit, LLAMA_8B, recompute="selective", fp8=True, **BATCH),
    "stock": functools.partial(stock_llama.fit, LLAMA_8B, recompute="full", **BATCH),
    "stock-selective": functools.partial(stock_llama.fit, LLAMA_8B, recompute="selective", **BATCH),
}


class Published(NamedTuple):
    """A run that its authors measured, in tokens a second for each GPU, and the arguments of `fit` most like it."""

    run: str
    speed: int
    job: dict


PUBLISHED = {
    # NVIDIA/JAX-Toolbox, docs/frameworks/maxtext/README.md: 0.721 s a step.
    "maxtext": Published(
        "MaxText, Llama 2 7B, bfloat16",
        11_362,
        {"source": LLAMA_2_7B, "gpus": "8xH100", "rows": 2, "tokens": 4096, "recompute": "selective"},
    ),
    # mosaicml/llm-foundry, scripts/train/benchmarking/README.md.
    "mpt-7b": Published(
        "LLM Foundry, MPT 7B, bfloat16, all recomputed",
        8_611,
        {"source": MPT_7B, "gpus": "8xH100", "rows": 32, "microbatches": 2, "tokens": 4096},
    ),
    "mpt-13b": Published(
        "LLM Foundry, MPT 13B, bfloat16, 64 GPUs",
        4_800,
        {"source": MPT_13B, "gpus": "64xH100", "rows": 2, "tokens": 2048, "recompute": "none"},
    ),
    # NVIDIA/Megatron-LM, examples/llama/README.md, with NeMo's recipe. It keeps whole weights on each GPU.
    "megatron": Published(
        "Megatron-Core, Llama 3 8B, FP8",
        13_812,
        {"source": LLAMA_8B, "gpus": "8xH100", "rows": 16, "microbatches": 16, "tokens": 8192}
        | {"recompute": "none", "fp8": True},
    ),
}
# pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md. Its H100s are held to 500 W and have slower memory,
# so they do not test the estimate.
ON_OTHER_CARDS = [
    Published("torchtitan, Llama 3.1 8B, bfloat16, 500 W", 6_667, {"source": LLAMA_8B, "tokens": 8192}),
    Published("torchtitan, Llama 3.1 8B, FP8, 500 W", 8_532, {"source": LLAMA_8B, "tokens": 8192}),
]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_speeds(names):
    print("Llama 8B on 8 H100s, with two rows of 8,192 tokens for each. Parts are in ms.\n")
    columns = [
        "Tokens a second for each GPU",
        "Of the bfloat16 peak",
        "GiB",
        "Matmuls",
        "Attention",
        "Other",
        "Traffic",
    ]
    print_header("Job", "Figure", *columns)
    for name in names:
        report = OURS[name]()
        time = report.time
        speed = time.tokens_a_second / time.gpus
        memory = f"{report.bytes_per_device / 2**30:.1f}{'' if report.fits else ', does not fit'}"
        parts = (time.matmuls, time.attention, time.other_kernels, time.traffic_within_nodes)
        cells = [
            f"{speed:,.0f}",
            f"{time.share_of_peak:.1%}",
            memory,
            *(f"{1e3 * part:,.0f}" for part in parts),
        ]
        print_row(name, "estimated, not run", *cells)
    for run, speed, job in [PUBLISHED["maxtext"], PUBLISHED["megatron"], *ON_OTHER_CARDS]:
        share = speed * flops_per_token(sx.models.abstract(job["source"]), job["tokens"]) / PEAK
        print_row(run, "published", f"{speed:,}", f"{share:.1%}", *[""] * 5)


def print_errors(names):
    print(
        "\nThe estimate for shardax's job that is most like a published run, in tokens a second for each GPU.\n"
    )
    print_header("Run", "Published", "Estimated, not run", "Error")
    for name in names:
        run, published, job = PUBLISHED[name]
        report = fit(**job)
        assert not report.time.uncounted_loops, (
            f"{name} has a loop of unknown length, so its time is not known"
        )
        speed = report.time.tokens_a_second / report.time.gpus
        print_row(run, f"{published:,}", f"{speed:,.0f}", f"{speed / published - 1:+.1%}")


def main(names):
    if unknown := set(names).difference(OURS, PUBLISHED):
        sys.exit(f"There is no job {unknown.pop()}. The jobs are {', '.join([*OURS, *PUBLISHED])}.")
    jax.config.update("jax_platforms", "cpu")
    print_speeds([name for name in names if name in OURS])
    print_errors([name for name in names if name in PUBLISHED])


if __name__ == "__main__":
    main(sys.argv[1:] or [*OURS, *PUBLISHED])
