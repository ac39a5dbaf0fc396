"""The logic of every command except `optimize` and `confirm`. The front ends call it."""
