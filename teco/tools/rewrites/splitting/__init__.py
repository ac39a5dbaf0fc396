"""The rewrites that share a loop among several programs, for launches that leave most SMs idle."""
