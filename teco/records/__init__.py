"""The typed records that packages and processes exchange. Standard library only, since the worker imports it too."""
