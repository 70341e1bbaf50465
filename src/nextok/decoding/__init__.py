"""The one decoding loop: parameters, constraints, sampling, beam search and the scheduler."""
