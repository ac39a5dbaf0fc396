"""Confines a job: `rules` says what it may touch, `linux` has the kernel enforce that, and `watch` names attempts."""
