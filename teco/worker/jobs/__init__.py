"""The jobs that the parent can send to the worker, one module for each kind."""
