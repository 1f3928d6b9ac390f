"""Convolutions with one group, and linear layers, for the back end. They have no public name."""
