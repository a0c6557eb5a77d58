"""The order of events in a micro-batch, and in the closing of a window."""
