"""What each command but `optimize` does, between the front ends and the parts below."""
