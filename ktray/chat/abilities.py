"""What a template does with the less common messages, found by rendering some."""

from dataclasses import dataclass

from ktray.chat.calls.call_format import CallFormat, declaration
from ktray.chat.conversation import Tool
from ktray.chat.template import ChatTemplate, Turn


@dataclass(frozen=True)
class Abilities:
    system: bool  # at the beginning
    late_system: bool  # in its place: neither hoisted nor dropped
    repeats: bool  # of one role
    tools: bool
    calls: bool  # and their results
    text_arguments: bool  # it wants them as JSON text, not as a mapping
    numbers_each_turn: bool  # It makes the ids of calls itself, and starts again from 0 in each turn.


def probe_abilities(template: ChatTemplate, call_format: CallFormat) -> Abilities:
    def shows(*roles: str) -> bool:
        turns = [{"role": role, "content": f"probe{index}"} for index, role in enumerate(roles)]
        return _in_order(template.probe(turns), *(turn["content"] for turn in turns))

    def exchange(arguments: object, index: int = 0) -> list[Turn]:
        # Kimi's template prints a call's id in place of its name.
        call_id = call_format.call_id.format(name="probe_tool", index=index) or "probe0000"
        call = {"id": call_id, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
        result = {"role": "tool", "content": "probe_result", "tool_call_id": call_id, "name": "probe_tool"}
        return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]

    def shows_call(arguments: object) -> bool:
        text = template.probe([question, *exchange(arguments)])
        mangled = "'probe_key" in text or '\\"probe_key' in text  # Python's spelling, or JSON's twice over
        return not mangled and _in_order(text, opener, "probe_tool", "probe_key", "probe_result")

    question: Turn = {"role": "user", "content": "?"}
    opener = template.reserved.mark(call_format.openers[0])
    # A template with a syntax of its own would teach the model calls that no parser here reads.
    known = bool(call_format.signature.search(template.source))
    as_mapping, as_text = shows_call({"probe_key": 1}), shows_call('{"probe_key": 1}')
    arguments = {} if as_mapping else "{}"
    first_id = call_format.call_id.format(name="probe_tool", index=0)
    two_turns = template.probe([question, *exchange(arguments), *exchange(arguments, 1)])
    return Abilities(
        system=shows("system", "user"),
        late_system=shows("system", "user", "assistant", "system", "user"),
        repeats=shows("user", "user"),
        tools=known and "probe_tool" in template.probe([question], [declaration(Tool("probe_tool"))]),
        calls=known and not call_format.own_history and (as_mapping or as_text),
        text_arguments=not as_mapping,
        numbers_each_turn=bool(first_id) and _in_order(two_turns, "probe_result", opener, first_id),
    )


def _in_order(text: str, *words: str) -> bool:
    for word in words:
        _, found, text = text.partition(word)
        if not found:
            return False
    return True
