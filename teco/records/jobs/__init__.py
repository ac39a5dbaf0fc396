"""The messages between the parent and its child processes."""
