"""Has a model draft a spec for a kernel file that has no workload."""
