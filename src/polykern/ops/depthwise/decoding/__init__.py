"""One decoding step of a causal 1-D convolution."""
