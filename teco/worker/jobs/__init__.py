"""One module for each kind of job that the parent can order."""
