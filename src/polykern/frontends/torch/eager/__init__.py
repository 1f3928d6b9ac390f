"""Calls on real tensors: looking them up, launching them and recording their gradients."""
