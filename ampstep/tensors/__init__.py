"""Work on plain tensors, on any device: their layout, their dtypes, copies, streams and tables of addresses."""
