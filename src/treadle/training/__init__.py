"""Pretraining and fine-tuning, which are one loop. Start at `run.py`."""
