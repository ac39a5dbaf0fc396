"""Turns a finished run into worked examples: what each step changed, and what it earned by itself."""
