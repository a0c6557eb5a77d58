"""`python -m ampstep.check`: checks every engine against float64 on this machine, and times it."""
