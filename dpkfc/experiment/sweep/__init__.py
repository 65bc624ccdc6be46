"""Many runs: validate a grid, freeze it, hand it to a launcher, and see what became of it."""
