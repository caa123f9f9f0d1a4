"""The fine-tuning and GRPO examples, on a tiny model with one token for each character."""

import contextlib
import io
import json
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardax as sx
from tests.models.tiny import peer_logits
from tests.processes import run_processes, start

EXAMPLES = Path(__file__).parent.parent / "examples"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "eos_token_id": 10,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a>{% endif %}"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    sx.save_pretrained(sx.models.create(CONFIG), folder)
    characters = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": characters, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "\n"}))
    return folder


def run(name, *arguments):
    example = runpy.run_path(str(EXAMPLES / name))
    example["main"](example["parser"].parse_args(list(map(str, arguments))))


def printed(name, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run(name, *arguments)
    return output.getvalue()


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


def fine_tuning(out, tiny, steps=8):
    return "fine_tune.py", out, "--model", tiny, "--rows", 12, "--steps", steps, "--learning-rate", 0.01


@pytest.mark.slow
def test_packed_rows_train_on_the_replies_alone(tiny):
    example = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    conversations = list(example["encoded"](sx.open(tiny), EXAMPLES / "conversations.jsonl"))
    _, targets, segments = example["packed"](conversations, 128).swapaxes(0, 1)
    lines = map(json.loads, (EXAMPLES / "conversations.jsonl").read_text().splitlines())
    replies = [message["content"] + "\n" for line in lines for message in line["messages"][1::2]]
    assert "".join(map(chr, targets[targets >= 0])) == "".join(replies)
    assert len(segments) < len(conversations) == segments.max()


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_devices_as_two_processes_train(tiny, tmp_path):
    whole, _ = run_processes(printed, *fine_tuning(tmp_path / "whole", tiny), devices=1)
    first, last = map(float, re.findall(r"held out ([\d.]+)", whole))
    assert last < first and len(losses_in(whole)) == 8

    with start(run, *fine_tuning(tmp_path / "cut", tiny, 1000), devices=4, stdout=subprocess.PIPE) as victim:
        next(line for line in victim.stdout if "held out" in line)
        victim.kill()
    with start(run, *fine_tuning(tmp_path / "cut", tiny), devices=3, stdout=subprocess.PIPE) as resumed:
        losses = losses_in(resumed.stdout.read())
    assert resumed.returncode == 0 and list(losses) == [5, 6, 7, 8]
    # Devices round their bfloat16 gradients before these are summed.
    np.testing.assert_allclose(list(losses.values()), list(losses_in(whole).values())[4:], atol=0.02)
    assert sx.load_pretrained(tmp_path / "cut/tuned").dtype == "bfloat16"


@pytest.mark.peers
@pytest.mark.extended
def test_transformers_runs_the_tuned_model(tiny, tmp_path):
    with start(run, *fine_tuning(tmp_path, tiny, 4), devices=2) as tuning:
        assert tuning.wait() == 0
    tokens = np.arange(40, 60)[None]
    ours = sx.load_pretrained(tmp_path / "tuned", dtype=np.float32)(tokens)
    np.testing.assert_allclose(peer_logits(tmp_path, tokens, "logits", "tuned"), ours, atol=1e-4)
    assert not np.allclose(ours, sx.load_pretrained(tiny)(tokens), atol=0.1)


@pytest.mark.slow
def test_the_reward_of_grpo_rises(tiny):
    output = printed("grpo.py", "--model", tiny, "--tp", 2, "--steps", 12, "--learning-rate", 0.01)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert len(rewards) == 12 and rewards[0] < 0.2 and rewards[-1] > 0.5
