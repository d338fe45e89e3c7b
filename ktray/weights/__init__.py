"""Reads GGUF and safetensors files."""
