"""`teco bench`: optimises a suite of kernel files."""
