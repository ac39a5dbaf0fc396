"""What the parent and its child processes send each other."""
