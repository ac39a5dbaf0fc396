"""From the code that torch.compile's Inductor generates to a kernel file and its spec. Nothing of it is executed."""
