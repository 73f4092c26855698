"""Settings: checking, recording and storing them, and finding the user's code that they name."""
