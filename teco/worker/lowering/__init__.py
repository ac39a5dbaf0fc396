"""Has Inductor write Triton for PyTorch code, without a GPU. It patches torch, so its process does nothing else."""
