"""`python -m ampstep`: trains a small language model on real text, once per precision mode."""
