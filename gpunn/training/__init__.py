"""From a `Config` and checked data to a fitted model, through the one loop in `trainer.py`."""
