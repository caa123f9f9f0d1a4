"""For the peers' Python: loads each export that jobs.json lists, and saves its logits or its error.

A job whose name starts with "text-" is loaded without its towers.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def logits_of(folder, adapter, tokens, text_only):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]  # as vLLM picks the class
    name = "AutoModelForCausalLM" if text_only else name
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    if adapter:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword).*")
            model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(tokens).long()).logits.numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job, (folder, adapter) in json.loads(Path("jobs.json").read_text()).items():
        try:
            np.save(f"{job}.npy", logits_of(folder, adapter, np.load("tokens.npy"), job.startswith("text-")))
        except Exception as error:
            Path(f"{job}.error").write_text(repr(error)[:1000])
