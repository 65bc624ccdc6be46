"""One function for each `task=`: it reads the config, builds the parts and calls them."""
