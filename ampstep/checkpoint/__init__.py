"""Saving and loading a step. docs/checkpoints.md describes the format."""

VERSION = 1
