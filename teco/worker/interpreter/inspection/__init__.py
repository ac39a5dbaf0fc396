"""Looks inside a running kernel: which way its guards go, whether its hints hold, and where it rounds to integers.

Each module wraps the operations of some ops. A wrapped operation takes the launch's LaunchInspection first.
"""
