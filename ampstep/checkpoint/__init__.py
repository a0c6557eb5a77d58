"""Saving and loading a step. docs/checkpoints.md describes the format."""

VERSION = 3
"""The newest. Only what is compact needs it, and all else is saved as version 1."""
