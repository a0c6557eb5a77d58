"""Compact storage: masters and optimizer state in fewer bits, and the noise with which they are rounded."""
