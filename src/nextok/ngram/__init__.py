"""N-gram models: estimating, storing and running them."""
