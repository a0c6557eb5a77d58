"""How gradients reach the optimizer, and how weights come back."""
