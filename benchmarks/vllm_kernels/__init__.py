"""`teco optimize` on three of vLLM's kernels, with their files unedited."""
