"""Shape dispatch: chooses which variant runs on which calls, and writes the module, patch and test for that."""
