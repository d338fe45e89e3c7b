"""Recasts a conversation as the messages that its template can render."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ktray.chat.abilities import Abilities
from ktray.chat.calls.call_format import CallFormat, Mark
from ktray.chat.calls.json_copy import dump
from ktray.chat.conversation import Message, Tool, ToolCall
from ktray.chat.reserved_tokens import without_surrogates
from ktray.chat.template import Turn
from ktray.chat.thinking import CLOSE


def as_turns(
    messages: Sequence[Message], tools: Sequence[Tool], form: CallFormat, can: Abilities, mark: Mark
) -> list[Turn]:
    """What a message becomes never depends on later ones, so each prompt of a conversation extends the last."""
    form = replace(form, layout=form.layout.marked(mark))
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    system = [message.content for message in leading]
    if tools and not can.tools:
        system.append(form.declare(form.layout, tools, mark))
    turns = [{"role": "system" if can.system else "user", "content": _joined(*system)}] if system else []
    paired = _paired(messages[len(leading) :], form.call_id, can.numbers_each_turn)
    for role, run in itertools.groupby(paired, lambda message: message.role):
        if role == "tool" and not can.calls:
            turns += form.results([message.content for message in run], mark)
        else:
            turns += (_turn(message, form, can) for message in run)
    return turns if can.repeats and can.late_system else _alternating(turns, strictly=not can.repeats)


def _paired(messages: Sequence[Message], id_form: str, numbers_each_turn: bool) -> Iterator[Message]:
    """Puts results right after their calls and in the same order, since most templates show no ids."""
    count = 0
    calls: list[tuple[ToolCall, str]] = []  # each with the id that the template is given
    for between, group in itertools.groupby(messages, lambda message: message.role in ("tool", "system")):
        if between:
            yield from _in_call_order(list(group), calls, id_form, count)
            calls = []
            continue
        for message in group:
            numbered = enumerate(message.tool_calls, 0 if numbers_each_turn else count)
            own = [(call, id_form.format(name=call.name, index=index) or call.id) for index, call in numbered]
            calls += own
            count += len(own)
            yield replace(message, tool_calls=[replace(call, id=new_id) for call, new_id in own])


def _in_call_order(
    messages: list[Message], calls: list[tuple[ToolCall, str]], id_form: str, count: int
) -> Iterator[Message]:
    """A result is known by its id, else by its tool's name, else by its place. `count` calls have been made."""
    waiting: defaultdict[tuple[str, str], deque[Message]] = defaultdict(deque)
    for message in messages:
        if message.role == "tool":
            waiting[message.tool_call_id, "" if message.tool_call_id else message.name].append(message)
    unanswered: deque[str] = deque()
    for call, new_id in calls:
        if results := (call.id and waiting[call.id, ""]) or waiting["", call.name] or waiting["", ""]:
            yield replace(results.popleft(), tool_call_id=new_id, name=call.name)
        else:
            unanswered.append(new_id)
    for result in itertools.chain(*waiting.values()):
        # Where the model reads ids, even a result that matches no call must have one of the model's form.
        new_id = unanswered.popleft() if unanswered else id_form.format(name=result.name or "unknown", index=count)
        yield replace(result, tool_call_id=new_id) if id_form else result
    yield from (message for message in messages if message.role != "tool")


def _turn(message: Message, form: CallFormat, can: Abilities) -> Turn:
    role = "user" if message.role == "system" and not can.late_system else message.role
    extras = {"reasoning_content": message.reasoning, "tool_call_id": message.tool_call_id, "name": message.name}
    turn: Turn = {"role": role, "content": message.content, **{key: text for key, text in extras.items() if text}}
    calls = [(call.name, _arguments(call)) for call in message.tool_calls]
    if calls and can.calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": name, "arguments": dump(values) if can.text_arguments else values},
            }
            for call, (name, values) in zip(message.tool_calls, calls, strict=True)
        ]
    elif calls:
        # Templates cut off all that comes before a closing think tag, and where the tokenizer has no token for the tag,
        # no mark tells theirs from an argument's. To JSON, the two spellings are the same.
        text = form.layout.render(calls).replace(CLOSE, CLOSE.replace("/", "\\/"))
        turn["content"] += ("\n" if message.content and not form.layout.opening else "") + text
    return turn


def _arguments(call: ToolCall) -> dict[str, Any]:
    """A call that was cut short must not end the conversation."""
    try:
        arguments = without_surrogates(json.loads(call.arguments))
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _alternating(turns: list[Turn], strictly: bool) -> list[Turn]:
    """Joins a user's neighbouring turns; `strictly`, the assistant's too, and lets the user speak first."""
    merged: list[Turn] = []
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        if strictly and role == "assistant" and all(turn["role"] == "system" for turn in merged):
            merged.append({"role": "user", "content": ""})
        if role == "user" or (strictly and role == "assistant" and not any("tool_calls" in turn for turn in run)):
            run = [run[-1] | {"content": _joined(*(turn["content"] for turn in run))}]
        merged += run
    return merged


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
