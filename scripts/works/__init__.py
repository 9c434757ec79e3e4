"""The works that `benchmark.py` times. Each module's `WORKS` holds their cases, with ours first."""
