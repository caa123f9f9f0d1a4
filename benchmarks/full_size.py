"""Memory for each H100, and estimated time, in real-size training steps, which are compiled without a GPU and not run.

It needs the `fit` extra. Name jobs to compile only those. It exits with 1 if one passes its limit.
"""

import sys
import time

import jax

import shardax as sx

COMPILE_SECONDS = 300
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN_35B = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
# transformers' defaults are the sizes of the 120B model.
PUBLISHED_GPT_OSS = {"source": {"model_type": "gpt_oss"}, "quantize": {"*.experts.*": sx.MXFP4()}}
GEMMA_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
}

LORA_ON_ONE = {"gpus": "1xH100", "tokens": 4096, "lora": 16}
PACKED = {"source": LLAMA_8B, "gpus": "8xH100", "rows": 2, "tokens": 8192, "packed": True}
QLORA = {"source": LLAMA_70B, "lora": 16, "quantize": sx.Affine(4, 64)}
EXPERTS = {
    "mesh": {"fsdp": 2, "ep": 8},
    "layouts": {"*.experts.*": sx.Flat("fsdp", within=sx.Axes(experts="ep")), "*": sx.Flat(("fsdp", "ep"))},
}
# Each job's limit in GiB, where None is the GPU's, and its arguments.
JOBS = {
    "8b": (28, PACKED),
    "8b-128k": (28, PACKED | {"rows": 1, "tokens": 1 << 17, "split_rows": 8}),
    "8b-1m": (20, {"source": LLAMA_8B, "gpus": "64xH100", "tokens": 1 << 20, "split_rows": 64}),
    "70b": (42, {"source": LLAMA_70B, "gpus": "64xH100", "tokens": 8192}),
    "70b-lora": (58, QLORA | {"gpus": "1xH100", "tokens": 8192}),
    "70b-lora-on-4": (18, QLORA | {"gpus": "4xH100", "tokens": 2048}),
    "35b-experts": (44, {"source": QWEN_35B, "gpus": "16xH100", "tokens": 4096} | EXPERTS),
    "gpt-oss-120b-lora": (74, LORA_ON_ONE | PUBLISHED_GPT_OSS | {"lora_targets": "*.self_attn.*"}),
    "gemma-27b-lora": (24, LORA_ON_ONE | {"source": GEMMA_27B, "quantize": sx.Affine(4, 64)}),
    "8b-overlap": (None, PACKED | {"overlap": True}),
    "8b-selective": (None, PACKED | {"recompute": "selective"}),
    "8b-host-optimizer": (None, PACKED | {"offload": "optimizer"}),
    "70b-lora-long": (None, QLORA | {"gpus": "1xH100", "tokens": 204800, "recompute": "offload"}),
}


def compiled(name):
    """The job's report, and the CPU seconds that it took."""
    start = time.process_time()
    report = sx.sizing.fit(**JOBS[name][1], search=False)
    return report, time.process_time() - start


def main(names):
    if unknown := set(names).difference(JOBS):
        sys.exit(f"There is no job {unknown.pop()}. The jobs are {', '.join(JOBS)}.")
    jax.config.update("jax_platforms", "cpu")
    print("Compiled, not run. Sizes are GiB for each GPU, and times are estimated.\n")
    columns = ["Job", "Memory", "Limit", "State", "Host", "Sent", "Overlapped", "Step, ms", "Of peak"]
    print(f"| {' | '.join(columns)} | Loops of unknown length | CPU seconds |")
    print("|---" * (len(columns) + 2) + "|")
    kept = []
    for name in names:
        report, seconds = compiled(name)
        limit, sent = JOBS[name][0], sum(report.bytes_sent.values())
        sizes = (report.bytes_per_device, limit << 30 if limit else report.usable_bytes)
        cells = [f"{size / 2**30:.1f}" for size in (*sizes, report.state_bytes, report.host_bytes, sent)]
        overlapped = sum(report.bytes_overlapped.values()) / max(sent, 1)
        cells += [
            f"{overlapped:.0%}",
            f"{1e3 * report.time.seconds:,.0f}",
            f"{report.time.share_of_peak:.1%}",
        ]
        print(f"| {name} | {' | '.join(cells)} | {report.open_loops} | {seconds:.0f} |", flush=True)
        if limit:
            kept.append(sizes[0] <= sizes[1] and not report.open_loops and seconds <= COMPILE_SECONDS)
    return int(not all(kept))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(JOBS)))
