"""The spec drafter agent, which writes a workload spec for a kernel file that has none."""
