"""Saving and loading a step. docs/formats.md describes the format."""

VERSION = 4
"""The newest format version, which is the highest that this release can read."""
