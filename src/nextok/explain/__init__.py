"""Why a model chose each token, as seen by observers in the decoding loop and the engine."""
