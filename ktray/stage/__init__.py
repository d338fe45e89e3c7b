"""Runs one step on one device."""
