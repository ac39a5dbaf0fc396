"""Runs worker jobs: the process pool, the GPUs that it shares out, and Ray clusters."""
