import json
import shutil

import pytest

import shardax as sx
from shardax.cli import chat_template
from shardax.cli.prompts import Prompts
from shardax.errors import CheckpointError
from tests.cli.test_commands import LLAMA, run
from tests.models.tiny import SMOLLM2

TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
  {% if loop.index > 5 %}{% break %}{% endif %}
{% generation %}{{ message.role[0] }}{{ message.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}>{% endif %}"""
SETTINGS = {"bos_token": {"content": "^"}, "eos_token": "$"}


def with_files(folder, files):
    """The tiny Llama, with a token for each character from the space on."""
    shutil.copytree(LLAMA, folder, dirs_exist_ok=True)
    characters = {"type": "BPE", "vocab": {chr(32 + token): token for token in range(101)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": characters, "decoder": {"type": "Fuse"}}
    for name, content in ({"tokenizer.json": tokenizer, "tokenizer_config.json": SETTINGS} | files).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")},
        {"chat_template.json": {"chat_template": TEMPLATE}},
        {"tokenizer_config.json": SETTINGS | {"chat_template": [{"name": "default", "template": TEMPLATE}]}},
    ],
)
def test_a_template_is_found_wherever_transformers_has_kept_it(files, tmp_path):
    tokens, ends = Prompts(sx.open(with_files(tmp_path, files))).chat("{{ 1 }}<", "be brief")
    assert "".join(chr(32 + token) for token in tokens) == '^s"be brief"u"{{ 1 }}<">' and ends == [
        ord("$") - 32
    ]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception('No system turn') }}", "No system turn"),
        ("{{ 'a' * 10**10 }}", "MemoryError"),
        ("{% for", "TemplateSyntaxError"),
    ],
)
def test_a_template_that_fails_or_oversteps_is_named(template, cause):
    with pytest.raises(CheckpointError, match=f"^Mine cannot be applied: .*{cause}"):
        chat_template.rendered(template, {}, "Mine")


def test_a_template_that_does_not_end_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS", 1)
    with pytest.raises(CheckpointError, match="more than 1 seconds"):
        chat_template.rendered(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", {}, "Mine"
        )


def test_a_base_model_has_no_template(tmp_path):
    assert "has no chat template" in run("generate", with_files(tmp_path, {}), "Hello", "--chat", status=2)


@pytest.mark.slow
def test_an_instruct_model_answers_a_question_and_says_why_it_stopped():
    answer = json.loads(run("generate", SMOLLM2, "What is the capital of France?", "--chat", "--json"))
    assert "Paris" in answer["text"] and answer["stop_reason"] == "stop"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["caf\udce9"], "is not UTF-8"),
        (["hi", "--system", "caf\udce9"], "is not UTF-8"),
        ([""], "PROMPT"),
        (["hi", "--top-k", 5], "temperature"),
    ],
)
def test_a_bad_request_is_one_line_with_no_prompt_before_it(arguments, message, tmp_path):
    (line,) = run("generate", with_files(tmp_path, {}), *arguments, status=2).splitlines()
    assert line.startswith("error: ") and message in line
