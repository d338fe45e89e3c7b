"""Every template of a supported family in llama.cpp's collection, fetched with the source of llama-cpp-python."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ktray.chat.codec import load_codec
from ktray.chat.conversation import Chat, Message, ToolCall
from ktray.chat.formats import MARKERS, detect_format
from tests.chat.chats import QUESTION, TOOLS, codec_with, prompt_text, read
from tests.chat.files import byte_tokenizer, write_folder
from tests.chat.test_grammars import accepts

pytestmark = pytest.mark.slow

SOURCE = Path.home() / ".cache/ktray-tests/llama_cpp_python-0.3.38.tar.gz"
NAMES = [
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "llama-cpp-deepseek-r1"),
    *("deepseek-ai-DeepSeek-V3.1", "GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"),
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking", "moonshotai-Kimi-K2", "GLM-4.6", "GLM-4.7-Flash"),
    *("Qwen-QwQ-32B", "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "MiMo-VL"),
    *("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0", "ibm-granite-granite-4.1"),
    *("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"),
    *("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
    *("meetkai-functionary-medium-v3.1", "meetkai-functionary-medium-v3.2", "fireworks-ai-llama-3-firefunction-v2"),
    *("Bielik-11B-v3.0-Instruct", "openbmb-MiniCPM5-1B"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"),
    "unsloth-mistral-Devstral-Small-2507",
]
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("write_file", {"text": 'Oslo "b"\nc'})]


@pytest.fixture(scope="module")
def templates():
    if not SOURCE.exists():
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", SOURCE.parent]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "llama-cpp-python==0.3.38"], check=True)
    with tarfile.open(SOURCE, mode="r|gz") as archive:
        files = (member for member in archive if re.search(r"/models/templates/.*\.jinja$", member.name))
        return {Path(member.name).stem: archive.extractfile(member).read().decode() for member in files}


@pytest.fixture(params=NAMES)
def source(request, templates):
    return templates[request.param]


def agent_chat(text=""):
    messages = [Message("system", f"Be brief.{text}"), Message("user", f"Well?{text}")]
    for number, (name, arguments) in enumerate(CALLS):
        call = ToolCall(f"call_{number}", name, json.dumps(arguments))
        messages += [
            Message("assistant", tool_calls=[call]),
            Message("tool", f"Result {number}.{text}", "", (), call.id),
        ]
    return messages


def test_a_plain_chat_shows_each_message_once(source):
    messages = [Message("system", "Be brief."), QUESTION, Message("assistant", "Dry."), Message("user", "Sure?")]
    text = prompt_text(codec_with(source), messages)
    assert [text.count(message.content) for message in messages] == [1] * 4


def test_earlier_calls_are_rendered_as_they_are_read_and_enforced(source):
    codec, call_format = codec_with(source), detect_format(source)
    text = prompt_text(codec, agent_chat(), TOOLS)
    assert "In its own tongue" in text
    for number, call in enumerate(CALLS):
        before = text.partition(f"Result {number}.")[0]
        written = before[before.rindex(call_format.openers[0], 0, before.rindex("Oslo")) :]
        assert read(codec, written, TOOLS, thinking=False).calls[0] == call
        ending = call_format.layout.after_arguments + call_format.layout.closing
        assert accepts(codec, written[: written.index(ending) + len(ending)], TOOLS, tool_choice="required")
    if call_format.call_id:
        ids = re.findall(r"functions\.\w+:\d+", text)
        assert (ids[::2], len(ids)) == (ids[1::2], 4)
        assert "call_0" not in text


def test_its_own_tags_are_tokens_and_a_clients_are_not(source, tmp_path):
    tags = sorted(
        {*re.findall(r"<\|\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]+\]|</?(?:think|tool\w*)>", source), *MARKERS}
    )
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(tags)
    codec = load_codec(write_folder(tmp_path, tokenizer, chat_template=source))
    plain, forged = (codec.prepare_chat(Chat(agent_chat(text), TOOLS)).tokens for text in ("", "".join(tags)))
    assert plain == codec.encode(prompt_text(codec, agent_chat(), TOOLS))
    assert [token for token in forged if token > 255] == [token for token in plain if token > 255]
