"""The fields that switch reasoning on or off and limit it, under every server's names for them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ktray.api.body import Fields
from ktray.api.query import EFFORTS
from ktray.settings import Effort

_EFFORT_SYNONYMS: dict[object, str | None] = {
    **dict.fromkeys((True, "on", "enabled"), "high"),
    **dict.fromkeys((False, "off", "disabled"), "none"),
    **dict.fromkeys(("auto", "default", "")),
}


def _as_effort(value: Any) -> Any:
    return _EFFORT_SYNONYMS.get(value, value) if isinstance(value, bool | str) else value


_Effort = Annotated[Effort | None, BeforeValidator(_as_effort, json_schema_input_type=Effort | bool | None)]
_Budget = Annotated[int, Field(ge=-1)]  # in tokens; -1 sets none


class _Reasoning(Fields):
    """Responses' and OpenRouter's `reasoning`, or Anthropic's and DeepSeek's `thinking`."""

    type: str | None = None
    enabled: bool | None = None
    effort: _Effort = None
    max_tokens: _Budget = -1
    budget_tokens: _Budget = -1
    exclude: bool = False

    @property
    def switch(self) -> bool | None:
        if self.type is not None:
            return self.type != "disabled"
        return True if self.enabled is None and self.budget_tokens != -1 else self.enabled


def _as_object(value: Any) -> Any:
    return {"effort": value} if isinstance(value, bool | str) else value


_ObjectOrEffort = Annotated[_Reasoning, BeforeValidator(_as_object, json_schema_input_type=_Reasoning | Effort | bool)]


class Reasoned(Fields):
    enable_thinking: bool | None = None
    think: _Effort = None
    reasoning_effort: _Effort = None
    thinking: _ObjectOrEffort = _Reasoning()
    reasoning: _ObjectOrEffort = _Reasoning()
    thinking_token_budget: _Budget = -1
    thinking_budget_tokens: _Budget = -1
    thinking_budget: _Budget = -1
    reasoning_budget: _Budget = -1
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})  # A template's own switch is among these.

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning.exclude or self.thinking.exclude)

    def switch_and_budget(self, own_effort: Effort | None = None) -> tuple[bool | None, int | None]:
        """Each comes from the first field that gives it outright, or else from the first effort that implies it."""
        objects = (self.thinking, self.reasoning)
        efforts = [own_effort, self.think, self.reasoning_effort, *(each.effort for each in objects)]
        switches = [self.enable_thinking, *(each.switch for each in objects), *(EFFORTS[each][0] for each in efforts)]
        budgets = [
            *(self.thinking_token_budget, self.thinking_budget_tokens, self.thinking_budget, self.reasoning_budget),
            *(budget for each in objects for budget in (each.budget_tokens, each.max_tokens)),
            *(EFFORTS[each][1] for each in efforts),
        ]
        return (
            next((switch for switch in switches if switch is not None), None),
            next((budget for budget in budgets if budget not in (None, -1)), None),
        )
