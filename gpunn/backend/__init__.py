"""Where arrays live: a device with its `xp` and its transfers, and how one is chosen."""
