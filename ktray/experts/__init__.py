"""Routed experts in host memory, and how a stage reaches them."""
