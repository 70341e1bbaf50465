"""N-gram models: estimating one, its folder and ARPA files, the engine, and sentence scoring."""
