"""All that the coordinator decides, without Ray, I/O or a clock. `step.py` is the way in."""
