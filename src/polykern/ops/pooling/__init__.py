"""Max and average pooling, for the torch.compile back end. They have no public names."""
