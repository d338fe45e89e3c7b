"""The model families. A new one is a file here and an entry in `FAMILIES`."""

from ktray.models.families import deepseek, glm, granite, llama, qwen2, qwen3

FAMILIES = (deepseek.FAMILY, glm.FAMILY, granite.FAMILY, llama.FAMILY, qwen2.DENSE, qwen2.MOE, qwen3.DENSE, qwen3.MOE)
