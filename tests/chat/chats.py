"""Tools, models of every format, and ways to look at their prompts and answers."""

import functools
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ktray.chat.codec import load_codec
from ktray.chat.conversation import CallArguments, CallStart, Chat, Content, Message, Thought, Tool
from ktray.chat.formats import MARKERS
from ktray.settings import Settings
from tests.chat.files import byte_tokenizer, shared_file, write_folder
from tests.support.granite import granite_folder

WEATHER = Tool(
    "weather",
    "The forecast for a city",
    {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "In its own tongue"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
WRITE = Tool(
    "write_file",
    "Saves a text",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "append": {"type": "boolean"},
            "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "lines": {"$ref": "#/$defs/lines"},
        },
        "required": ["text"],
        "$defs": {"lines": {"type": "array", "items": {"type": "number"}}},
    },
)
CLOCK = Tool("clock")
TOOLS = [WEATHER, WRITE, CLOCK]
QUESTION = Message("user", "Well?")

TEMPLATES = {
    "deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-v3.1": "deepseek-ai-DeepSeek-V3.1",
    "kimi": "Kimi-K2-Instruct",
    "glm": "GLM-4.6",
    "qwen3-coder": "Qwen3-Coder",
    "hermes": "Qwen-Qwen3-0.6B",
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def deepseek(text):
    """Writes `<tool sep>` and the like with DeepSeek's characters."""
    for words in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"<tool {words}>", f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581"))
    return text


# What a template must mention to have each format.
SIGNATURES = {
    "deepseek-r1": deepseek("<tool calls begin><tool sep>```json"),
    "deepseek-v3.1": deepseek("<tool calls begin>"),
    "kimi": "<|tool_calls_section_begin|>",
    "glm": "<tool_call><arg_key>",
    "qwen3-coder": "<tool_call><parameter=",
    "granite": "<|tool_call|>",
    "hermes": "",
}


@functools.cache
def codec_with(template, force_think=False):
    """A token for every byte, and a control token for every marker."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<think>", "</think>", *sorted(MARKERS)])
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), tokenizer, chat_template=template)
        return load_codec(Path(folder), Settings(model="m", force_think=force_think))


def stand_in(name):
    """Has the format, and needs no published file."""
    return codec_with(f"{{# {SIGNATURES[name]} #}}{CHATML}")


@functools.cache
def published(name, force_think=False):
    if name == "granite":
        return load_codec(granite_folder(), Settings(model="m", force_think=force_think))
    return codec_with(shared_file(f"chat-templates/{TEMPLATES[name]}.jinja").read_text(), force_think)


def prompt_text(codec, messages, *tools, **options):
    return b"".join(map(codec.spelling, codec.prepare_chat(Chat(messages, *tools, **options)).tokens)).decode()


@dataclass
class Answer:
    content: str = ""
    calls: list = field(default_factory=list)  # of names and arguments, which stay text if they are not JSON
    reasoning: str = ""


def joined(parts):
    answer, last = Answer(), None
    for part in parts:
        match part:
            case Thought(text) if text and (last is None or isinstance(last, Thought)):
                answer.reasoning += text
            case Content(text) if text:
                answer.content += text
            case CallStart(name) if name:
                answer.calls.append((name, ""))
            case CallArguments(text) if text and isinstance(last, CallStart | CallArguments):
                answer.calls[-1] = answer.calls[-1][0], answer.calls[-1][1] + text
            case _:
                raise AssertionError(f"{part} after {last}")
        last = part
    answer.calls = [(name, _loaded(arguments)) for name, arguments in answer.calls]
    return answer


def read_tokens(codec, prompt, tokens, stops=()):
    stream = codec.chat_stream(prompt, stops)
    parts = [part for token in tokens for part in stream.push(token)]
    return joined(parts + stream.finish(cut_short=not codec.end_tokens & {*tokens[-1:]}))


def read(codec, text, *tools, stops=(), ended=True, **options):
    """The answer of a model that writes `text`, and then an end token if it has `ended`."""
    tokens = codec.encode(text, add_bos=False) + [min(codec.end_tokens)] * ended
    return read_tokens(codec, codec.prepare_chat(Chat([QUESTION], *tools, **options)), tokens, stops)


def _loaded(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
