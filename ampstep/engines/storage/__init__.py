"""Compact masters and optimizer state: the formats, and converting tensors to and from them."""
