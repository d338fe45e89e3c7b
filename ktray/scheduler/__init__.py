"""Requests, and the loop that turns them into steps."""
