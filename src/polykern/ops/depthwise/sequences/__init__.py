"""Short causal 1-D convolutions over packed sequences, with the states that join their chunks.

A call has up to three parts. `packing` measures how far back each token may look. A main kernel
(`cpu`, `gpu` or `general`) convolves every token that needs no state. `edges` then does the few
tokens of each sequence that touch a state.
"""
