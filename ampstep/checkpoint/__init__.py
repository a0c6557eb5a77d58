"""Saving and loading a step. docs/checkpoints.md describes the format."""

VERSION = 3
"""The newest. A state that has nothing of what it added is saved as version 1."""
