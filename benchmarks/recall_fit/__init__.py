"""Whether the worked examples that TECO recalls apply to the kernel, by model-written labels."""
