"""The two passes over memory, measure and apply, once per kind of hardware."""
