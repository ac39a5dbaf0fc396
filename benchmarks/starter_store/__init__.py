"""The kernels and rewrites from which the starter store is built. All are model-written."""
