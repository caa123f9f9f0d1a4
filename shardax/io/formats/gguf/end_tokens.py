"""The tokens at which llama.cpp stops. A file gives the ids of few, and llama.cpp knows the others by their text."""

from collections.abc import Mapping

import gguf

from shardax.aliases import Parsed

_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS = {
    # The end of a text.
    "<|endoftext|>",
    "<|end_of_text|>",
    "<eos>",
    "[EOS]",
    "<\uff5cend▁of▁sentence\uff5c>",
    # The end of a turn, or a call of a tool.
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<end_of_utterance>",
    "<|return|>",
    "<|call|>",
    "<|flush|>",
    "<|calls|>",
    "<|tool_response>",
    # What follows a filled-in gap in code.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<|file_sep|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<reponame>",
}
# In the vocabularies of Qwen and Gemma, "</s>" is a tag of HTML.
_ENDS_IF_CONTROL = frozenset(("</s>", "<PAD>", "[PAD]", "<REPO>"))
# Beside either pair, "<|end|>" closes one message of a turn, such as the model's reasoning.
_TURNS_OF_MESSAGES = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


def end_tokens(metadata: Mapping[str, Parsed]) -> list[int]:
    """Returns the ids that end generation, with that of the end of the text first."""
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _ROLES]
    ends = [token for token in stated if type(token) is int]
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    kinds = metadata.get("tokenizer.ggml.token_type")

    def is_control(index: int) -> bool:
        return kinds is not None and kinds[index] == gguf.TokenType.CONTROL

    named = {
        text: index
        for index, text in enumerate(tokens)
        if text in _ENDS or (text in _ENDS_IF_CONTROL and is_control(index))
    }
    ends += named.values()
    if any(pair <= named.keys() for pair in _TURNS_OF_MESSAGES):
        ends = [token for token in ends if token != named.get("<|end|>")]
    return list(dict.fromkeys(ends))
