"""The step inside a framework. `transformers` and `lightning` are public, and each imports its framework."""
