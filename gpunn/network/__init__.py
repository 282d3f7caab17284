"""The maths, written once against the Array API. Start with `layers.py`, then `step.py`."""
