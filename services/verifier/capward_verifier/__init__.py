"""The verifier: who sent a worker packet."""
