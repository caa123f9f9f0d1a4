"""The llm-compressor side of quantizing.py: GPTQ to symmetric 4-bit integers in groups of 64, by its defaults."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM

name, folder = sys.argv[1], Path(sys.argv[2])
torch.set_num_threads(1)
# A CPU without bfloat16 instructions multiplies in float32 far faster.
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
rows = np.load(folder / "calibration.npy")
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = 64
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": np.ones_like(rows).tolist()}),
    recipe=GPTQModifier(config_groups={"weights": scheme}, ignore=["lm_head", "re:.*router.*"]),
    num_calibration_samples=len(rows),
    max_seq_length=rows.shape[1],
)
seconds = time.process_time()
with torch.no_grad():
    logits = np.stack(
        [model(torch.tensor(row[None]).long()).logits[0] for row in np.load(folder / "scored.npy")]
    )
model.to(torch.bfloat16).save_pretrained(folder / "gptq", save_compressed=True)
np.save(folder / "gptq/logits.npy", logits)
(folder / "gptq/seconds").write_text(str(seconds))
