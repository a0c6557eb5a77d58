"""Saving and loading a step. docs/checkpoints.md describes the format."""

VERSION = 2
"""The newest. Only what is compact needs it, and all else is saved as version 1."""
