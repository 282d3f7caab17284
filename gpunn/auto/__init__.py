"""`train` and `tune`, and all that they choose for the user. Begin at `fit`, in `api.py`."""
