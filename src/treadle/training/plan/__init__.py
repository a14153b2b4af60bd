"""From what the user asked for to a plan that leaves nothing open. Start at `resolve.py`."""
