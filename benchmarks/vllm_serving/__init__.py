"""`teco optimize` on vLLM's kernels from AgentKernelArena, at the sizes of a serving engine."""
