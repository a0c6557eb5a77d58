"""Casting a model to 16 bits, for the master modes."""
