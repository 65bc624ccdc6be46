"""From a config to live objects: data, model, optimizer, preconditioner and training."""
