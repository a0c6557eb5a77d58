"""The base class of hooks, and the ready-made ones."""
