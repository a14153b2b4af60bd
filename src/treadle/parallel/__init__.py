"""Many processes on one model. The splits are applied to a finished model from outside: start at `parallelize.py`."""
