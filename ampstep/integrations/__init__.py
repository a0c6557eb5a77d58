"""The step inside a framework. `transformers`, `lightning` and `accelerate` are public, and import theirs."""
