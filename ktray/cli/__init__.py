"""The `ktray` command."""
