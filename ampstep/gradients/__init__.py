"""Backward passes, the window that sums their gradients, and the norms of those sums."""
