"""Problems of the benchmark suites, each as PyTorch code with a spec."""
