"""How examples/fine_tune.py turns conversations into tokens."""

import json
import runpy
from pathlib import Path

import pytest

import shardax as sx
from tests.cli.test_chat import SETTINGS, with_files

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))
TEMPLATE = """\
{{ bos_token }}{{ strftime_now('%%') }}
{%- for message in messages %}
  {% if loop.index > 5 %}{% break %}{% endif %}
{{ message.role[0] }}>{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}a>{% endif %}"""
ASKED, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Aye"}


def encoded(folder, *lines):
    """With a tokenizer that marks the start of a text, as SentencePiece does, and that a trainer left cutting."""
    with_files(
        folder, {"tokenizer_config.json": SETTINGS, "chat_template.jinja": TEMPLATE.encode("utf-8-sig")}
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": "_"}
    tokenizer["truncation"] = {"max_length": 3, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "data").write_text("\n".join(map(json.dumps, lines)))
    return list(EXAMPLE["encoded"](sx.open(folder), folder / "data"))


def test_a_conversation_gets_the_tokens_of_its_whole_text(tmp_path):
    conversations = encoded(tmp_path, {"messages": [ASKED, REPLY] * 2})
    texts = ["".join(chr(32 + token) if token >= 0 else "." for token in row) for row in conversations[0]]
    assert texts == ["_^%u>Hi$a>Aye$u>Hi$a>Aye$", "..........Aye$.......Aye$"]
    with pytest.raises(ValueError, match="no reply in its first 9 tokens"):
        EXAMPLE["packed"](conversations, 9)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"conversations": [ASKED, REPLY]}, "messages"),
        ({"messages": [ASKED, REPLY | {"role": "Assistant"}, ASKED, REPLY]}, "Assistant"),
        ({"messages": [ASKED, REPLY | {"content": None}]}, "None"),
        ({"messages": [ASKED]}, "nothing to learn"),
    ],
)
def test_a_line_that_would_teach_something_else_is_named(line, cause, tmp_path):
    with pytest.raises(ValueError, match=f"^Line 2 of .*{cause}"):
        encoded(tmp_path, {"messages": [ASKED, REPLY]}, line)
