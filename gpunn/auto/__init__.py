"""What chooses for the user: the race between recipes, and `tune`."""
