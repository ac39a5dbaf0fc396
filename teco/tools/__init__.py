"""The search's tools that need no model: knobs, the tuner, built-in rewrites, diagnosis, ncu and docs lookup."""
