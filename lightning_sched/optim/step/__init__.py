"""One step of our optimizers: from checking a group's tensors to running its rule on them."""
