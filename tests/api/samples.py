"""A template that reasons and calls tools as Qwen3 does, and what such a model might say."""

import json

AGENT_CONTEXT = 20_000
AGENT_TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }} Call them within <tool_call></tool_call>.{% endif %}"
    "{% if house is defined %}[{{ house }}]{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
ASK = [{"role": "user", "content": "Rain?"}]
THOUGHT, PREAMBLE = "Two cities\u2028🚀.", "Let me look."
ARGUMENTS = [{"city": "Tromsø"}, {"city": '東京 "x"'}]


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


CALLS = [call("weather", arguments) for arguments in ARGUMENTS]
TURN = f"<think>\n{THOUGHT}\n</think>\n\n{PREAMBLE}\n" + "\n".join(CALLS)
# The conversation after that turn and its results.
FED_BACK = f"[user]Rain?[assistant]<think>{THOUGHT}</think>{PREAMBLE}{''.join(CALLS)}[tool]wet[tool]dry[assistant]"
