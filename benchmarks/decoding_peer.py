"""The transformers side of decoding.py, which runs it with the peers' Python. Prints one line of JSON."""

import json
import resource
import sys
import time

import torch
import transformers


class Clock(transformers.generation.BaseStreamer):
    """Notes when the prompt goes in, and when each token comes out."""

    def __init__(self, now):
        self.now = now
        self.times = []

    def put(self, value):
        self.times.append(self.now())

    def end(self):
        pass


def main():
    name, prompt, new_tokens, runs, one_core = json.loads(sys.argv[1])
    if one_core:
        torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = torch.tensor([prompt])
    clocks = [Clock(time.process_time if one_core else time.perf_counter) for _ in range(runs)]
    for clock in clocks:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, streamer=clock, **lengths
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"times": [clock.times for clock in clocks], "peak": peak}))


if __name__ == "__main__":
    main()
