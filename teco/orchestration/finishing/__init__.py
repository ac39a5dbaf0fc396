"""The end of a run: choose the winners, confirm them, and write the module, the patch and the result."""
