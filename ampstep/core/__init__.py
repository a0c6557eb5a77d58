"""Parameters, gradients and the window: the data that every other layer works on."""
