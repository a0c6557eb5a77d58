"""The parameters, the fp32 masters behind the 16-bit ones, and casting a model to 16 bits."""
