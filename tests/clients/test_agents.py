"""Five turns in the shape that each kind of agent sends. Calls are scripted, as a small model's may stray."""

import json
import secrets

import pytest

from tests.api.samples import CITY

SYSTEM = "You are a careful coding agent. Read a file before you change it, and keep your answers short. " * 8
TASK = "Find out why the forecast is wrong."
READ = {
    "name": "read",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
}
IMAGE = "data:image/png;base64,AAAA"


def claude_code(server):
    tools = [
        {"name": "read", "input_schema": READ["parameters"]},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": TASK, "cache_control": {"type": "ephemeral"}}]}]
    for turn in range(5):
        billing = f"x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch={secrets.token_hex(3)};"
        system = [{"type": "text", "text": text} for text in (billing, "Claude. " + SYSTEM)]
        fields = {"system": system, "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
        with server.anthropic.messages.stream(model="claude", max_tokens=2, **fields) as stream:
            usage = stream.get_final_message().usage
        yield usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "read", "input": {"path": f"{turn}.png"}}
        image = {"type": "image", "source": {"type": "url", "url": IMAGE}}
        messages += [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Look.", "signature": "s"}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": [image]}]},
            {"role": "system", "content": f"Reminder {turn}: the list of tasks is empty."},
        ]


def codex(server):
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {
            "type": "namespace",
            "name": "mcp__sky",
            "description": "",
            "tools": [{"type": "function", "name": "weather", "parameters": CITY}],
        },
        {"type": "web_search"},
    ]
    items = [
        {"role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in [("developer", "Stay in the folder."), ("user", TASK)]
    ]
    for turn in range(5):
        fields = {"instructions": "Codex. " + SYSTEM, "input": items, "tools": tools, "reasoning": {"effort": "medium"}}
        *_, last = server.client.responses.create(model="gpt", max_output_tokens=2, store=False, stream=True, **fields)
        yield last.response.usage.input_tokens, last.response.usage.input_tokens_details.cached_tokens
        items += [
            {"type": "custom_tool_call", "call_id": f"a{turn}", "name": "apply_patch", "input": f"+{turn}"},
            {
                "type": "function_call",
                "call_id": f"b{turn}",
                "namespace": "mcp__sky",
                "name": "weather",
                "arguments": '{"city": "Oslo"}',
            },
            {"type": "custom_tool_call_output", "call_id": f"a{turn}", "output": "Done"},
            {"type": "function_call_output", "call_id": f"b{turn}", "output": "rain"},
            *[{"role": "developer", "content": "The network is now open."}] * (turn == 2),
        ]


def cline(server):
    messages = [
        {"role": "system", "content": "Cline. " + SYSTEM},
        {"role": "user", "content": [{"type": "text", "text": TASK}]},
    ]
    for turn in range(5):
        fields = {
            "messages": messages,
            "tools": [{"type": "function", "function": READ}],
            "stream_options": {"include_usage": True},
        }
        *_, last = server.client.chat.completions.create(model="m", max_tokens=2, stream=True, **fields)
        yield last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens
        call = {
            "id": f"call_{turn}",
            "type": "function",
            "function": {"name": "read", "arguments": json.dumps({"path": f"{turn}.py"})},
        }
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "See the image."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
        ]


def open_webui(server):
    """Ollama's client drops the count of cached tokens, so it comes from the server's totals."""
    messages = [{"role": "system", "content": "Chat. " + SYSTEM}]
    for turn in range(5):
        messages.append({"role": "user", "content": f"And question {turn}?"})
        before = server.stats()["served"]["cached_tokens"]
        lines = [*server.ollama.chat("m", messages, options={"num_predict": 4, "seed": 1}, stream=True)]
        yield lines[-1].prompt_eval_count, server.stats()["served"]["cached_tokens"] - before
        messages.append({"role": "assistant", "content": "".join(line.message.content for line in lines)})


@pytest.mark.parametrize(
    "agent", [claude_code, *(pytest.param(agent, marks=pytest.mark.slow) for agent in (codex, cline, open_webui))]
)
def test_every_later_turn_finds_nine_tenths_of_the_previous_prompt_cached(server, agent, record_property):
    prompts, cached = zip(*agent(server), strict=True)
    shares = [found / previous for found, previous in zip(cached[1:], prompts, strict=False)]
    record_property("least share", min(shares))
    assert len(shares) == 4
    assert min(shares) >= 0.9
    assert cached[0] < prompts[0] / 2
