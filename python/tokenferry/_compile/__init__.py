"""The calls as PyTorch operations, for autograd and `torch.compile`."""
