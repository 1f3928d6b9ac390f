"""Calls that PyTorch traces or transforms: torch.compile, export, fake tensors and torch.func."""
