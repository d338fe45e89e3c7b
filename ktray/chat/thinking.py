"""The think block with which a reasoning model begins its answer."""

import re

THINK_TAGS = ("<think>", "</think>")
# The variables by which templates turn reasoning on: Qwen's and GLM's, and DeepSeek's.
THINKING_ON = {"enable_thinking": True, "thinking": True}


def open_tag(prompt: str) -> str:
    """The end of a prompt that has just opened a think block, from the tag on; otherwise nothing."""
    match = re.search(r"<think>\s*\Z", prompt)
    return match[0] if match else ""


def with_open_block(prompt: str) -> str:
    """An empty block at the end is how a template skips reasoning, so it gives way."""
    return prompt if open_tag(prompt) else re.sub(r"<think>\s*</think>\s*\Z", "", prompt) + "<think>\n"
