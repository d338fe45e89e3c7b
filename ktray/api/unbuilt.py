"""Fields of other servers that would change the answer and are not built. They are refused unless they are neutral."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from ktray.api.errors import unsupported

_IsNeutral = Callable[[Any, Mapping[str, Any]], bool]  # of a field's value, and the object that it is in

_SAMPLERS = "use temperature, top_k, top_p and min_p"
_PENALTIES = "use repeat_penalty, presence_penalty or frequency_penalty"
_ADAPTERS = "merge the adapter into the model, and serve that"
STATELESS = "ktray stores nothing between requests, so send the whole conversation"


def _is(*neutral: Any) -> _IsNeutral:
    return lambda value, _: value in neutral


def _is_empty(value: Any, _: Mapping[str, Any]) -> bool:
    return not value


def _is_at_most(most: float) -> _IsNeutral:
    return lambda value, _: isinstance(value, int | float) and value <= most


def _has(key: str, *neutral: Any) -> _IsNeutral:
    return lambda value, _: isinstance(value, dict) and value.get(key) in neutral


def _has_no_weight(adapters: Any, _: Mapping[str, Any]) -> bool:
    return not adapters or (isinstance(adapters, list) and all(_has("scale", 0)(each, {}) for each in adapters))


def _is_usual_order(samplers: Any, _: Mapping[str, Any]) -> bool:
    """llama.cpp takes names or their letters, and switches off what is not listed."""
    usual = ["top_k", "top_p", "min_p", "temperature"] if isinstance(samplers, list) else [*"kpmt"]
    return not samplers or (isinstance(samplers, list | str) and [name for name in samplers if name in usual] == usual)


def _is_off_by_threshold(probability: Any, body: Mapping[str, Any]) -> bool:
    threshold = body.get("xtc_threshold")
    return probability == 0 or (isinstance(threshold, int | float) and threshold > 0.5)


# The names, which of their values change nothing, and what to do instead.
_GROUPS: list[tuple[str, _IsNeutral, str]] = [
    ("mirostat mirostat_mode top_a dynatemp_range dynamic_temperature smoothing_factor", _is(0), _SAMPLERS),
    ("typical_p typical tfs_z tfs", _is(0, 1), _SAMPLERS),
    ("top_n_sigma nsigma adaptive_target", _is_at_most(0), _SAMPLERS),
    ("min_keep", _is_at_most(1), _SAMPLERS),
    ("xtc_probability", _is_off_by_threshold, _SAMPLERS),
    ("samplers", _is_usual_order, "leave it out, since the order of the samplers is fixed"),
    ("do_sample", lambda value, body: bool(value) or body.get("temperature") == 0, "set temperature to 0"),
    ("use_beam_search penalty_alpha", _is(0), _SAMPLERS),
    ("num_beams guidance_scale", _is(1), _SAMPLERS),
    ("dry_multiplier no_repeat_ngram_size", _is(0), _PENALTIES),
    ("repetition_detection", _has("max_pattern_size", None, 0), _PENALTIES),
    ("logits_processors custom_logit_processor vllm_xargs watermarking", _is_empty, "leave it out"),
    ("banned_strings bad_words_ids", _is_empty, "use bad_words"),
    ("lora", _has_no_weight, _ADAPTERS),
    ("lora_path lora_request", _is_empty, _ADAPTERS),
    ("grammar_lazy structural_tag", _is_empty, "use tools, or a grammar for the whole answer"),
    ("stop_regex", _is_empty, "use stop"),
    ("n_indent t_max_predict_ms", _is_at_most(0), "use max_tokens or stop"),
    ("n n_cmpl best_of", _is(1), "send n to /v1/chat/completions or /v1/completions"),
    ("n_probs post_sampling_probs logprob_token_ids return_tokens_as_token_ids", _is_empty, "use logprobs"),
    ("prompt_logprobs", _is(), "send echo and logprobs to /v1/completions"),
    ("echo", _is(False), "use /v1/completions"),
    ("skip_special_tokens", _is(True), "use return_token_ids and /detokenize"),
    ("add_special_tokens", _is(False), "use /v1/completions"),
    (
        "add_generation_prompt",
        lambda value, body: bool(value or body.get("continue_final_message")),
        "use continue_final_message",
    ),
    ("separate_reasoning", _is(True), "reasoning always comes apart from the content"),
    ("reasoning_format", _is("auto", "deepseek", "parsed"), "reasoning always comes apart from the content"),
    ("chat_template", _is_empty, "start the server with --chat-template"),
    ("truncate_prompt_tokens", _is(-1), "shorten the prompt"),
    ("prompt_embeds input_ids", _is_empty, "send token ids as the prompt of /v1/completions"),
    ("functions", _is_empty, "send them as tools"),
    ("function_call", _is("none", "auto"), "use tools and tool_choice"),
    ("tool_choice", _is("none", "auto"), "send it at the top level of a chat, with its tools"),
    ("audio moderation web_search_options compaction", _is(), "leave it out"),
    ("modalities", _is([], ["text"]), "this model writes only text"),
    ("mcp_servers container", _is_empty, "run the tools in the client"),
    ("multi_agent", _has("enabled", False), "run the agents in the client"),
    ("previous_response_id conversation background session_params", _is_empty, STATELESS),
    ("thread", _has("type", "create"), STATELESS),
]
_UNBUILT = {name: (is_neutral, instead) for names, is_neutral, instead in _GROUPS for name in names.split()}


def refuse_unbuilt(body: Mapping[str, Any], built: Container[str]) -> None:
    """`built` has the fields of the request's own protocol, some of which other protocols lack."""
    for name, (is_neutral, instead) in _UNBUILT.items():
        if name not in built and body.get(name) is not None and not is_neutral(body[name], body):
            raise unsupported(name, instead)
