"""OpenAI's completions."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from ktray.api.answers import Answers, Delta
from ktray.api.blocks import Blocks
from ktray.api.endpoint import Generation
from ktray.api.errors import unsupported
from ktray.api.fields import Alternatives
from ktray.api.protocols.openai import ChoiceReply, CommonRequest, error_body, token_text
from ktray.api.routes import Json, Protocol, Route
from ktray.api.service import Service
from ktray.messages.generation import Logprobs


def _prompts(value: Any) -> list[str | list[int]]:
    prompts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    for prompt in prompts:
        if prompt in ("", []):
            raise ValueError("must not be empty")
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt))):
            raise ValueError("must be a string or a list of token ids, or a list of those")
    return prompts


class CompletionRequest(CommonRequest):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda value: None if value is False else value)] = None
    suffix: str = ""
    add_special_tokens: bool = True


def _complete(service: Service, request: CompletionRequest) -> Generation:
    """The continuations of one prompt or several."""
    if request.suffix:
        raise unsupported("suffix", "write the model's own fill-in-the-middle tokens into the prompt")
    query = request.choices_query(
        request.prompt,
        request.echo,
        usual_max_tokens=16,
        add_bos=request.add_special_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    answers = service.prepare(query)
    return Generation(answers, _Reply(request, service, answers))


class _Offsets:
    """Where one choice's tokens begin, in characters of its prompt and answer together."""

    def __init__(self, start: int) -> None:
        self._next, self._decode = start, codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def of(self, spelling: bytes) -> int:
        offset = self._next
        self._next += len(self._decode(spelling))
        return max(0, offset)


class _Reply(ChoiceReply):
    def __init__(self, request: CompletionRequest, service: Service, answers: Answers) -> None:
        super().__init__(request, service, "cmpl", "text_completion")
        self._with_logprobs = request.logprobs is not None
        self._echoes: dict[int, tuple[str, Sequence[int]]] = {}  # that are still to be sent
        self._offsets: dict[int, _Offsets] = {}
        for index, choice in enumerate(answers.choices if request.echo or self._with_logprobs else ()):
            prompt, tokens = request.prompt[index // request.n], choice.request.prompt
            spelt = service.spell(tokens)
            text = prompt if isinstance(prompt, str) else spelt
            # A BOS that was added lies before the text.
            self._offsets[index] = _Offsets(len(text) - len(spelt) * request.echo)
            if request.echo:
                self._echoes[index] = text, tokens

    def _words(self, delta: Delta) -> Json:
        has_begun = delta.tokens or delta.finish
        echo, prompt = self._echoes.pop(delta.index, ("", ())) if has_begun else ("", ())
        text = echo + Blocks(delta.parts).text_of("content")
        return {"text": text, "logprobs": self._logprobs(delta, prompt) if self._with_logprobs else None}

    def _logprobs(self, delta: Delta, prompt: Sequence[int]) -> Json:
        codec, offsets = self._codec, self._offsets[delta.index]
        scores: list[Logprobs | None] = [None] if prompt else []  # nothing predicts the first token
        scores += [*delta.prompt_logprobs, *delta.logprobs]
        names = [token_text(codec.spelling(token)) for token in (*prompt, *delta.tokens)]

        def likeliest(name: str, score: Logprobs) -> dict[str, float]:
            pairs = [(token_text(codec.spelling(token)), logprob) for token, logprob in score.likeliest]
            top: dict[str, float] = {}
            for key, logprob in (*pairs, (name, score.chosen)):
                top.setdefault(key, logprob)
            return top

        return {
            "tokens": names,
            "token_logprobs": [score and score.chosen for score in scores],
            "top_logprobs": [score and likeliest(name, score) for name, score in zip(names, scores, strict=True)],
            "text_offset": [*map(offsets.of, (*map(codec.spelling, prompt), *map(codec.piece, delta.tokens)))],
        }


PROTOCOL = Protocol([Route("/v1/completions", _complete, CompletionRequest)], error_body)
