"""Compare the runs under a name, from their files alone and without torch."""
