"""Telling users what is wrong with their run."""
