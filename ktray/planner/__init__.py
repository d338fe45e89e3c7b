"""Turns a model, hardware and settings into a deployment plan."""
