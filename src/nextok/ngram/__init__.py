"""N-gram models: counting, smoothing, ARPA and folders, the engine, and sentence scoring."""
