"""Plain torch operations and the optimizer's own `step()`."""
