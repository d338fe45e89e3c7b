"""Each protocol translates to a `Query`, and from `Delta`s. The first words the errors of all other routes."""

from ktray.api.protocols import anthropic, chat, completions, ollama, openai, responses, tokens

PROTOCOLS = [module.PROTOCOL for module in (openai, chat, completions, responses, anthropic, ollama, tokens)]
