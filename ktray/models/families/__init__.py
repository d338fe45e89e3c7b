"""The model families. A new one is a file here and an entry in `FAMILIES`."""

from ktray.models.families import deepseek, granite, qwen3

FAMILIES = (deepseek.FAMILY, granite.FAMILY, qwen3.FAMILY)
