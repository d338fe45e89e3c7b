"""What crosses processes. Imports no torch."""
