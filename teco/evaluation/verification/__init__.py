"""Decides whether a candidate is correct. `checks.py` lists the checks, and `verifier.py` runs them."""
