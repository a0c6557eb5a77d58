"""The parts behind `integrations/transformers.py`. None of them is public."""
