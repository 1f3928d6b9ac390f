"""Elementwise functions as data: recorded with promotion, differentiated, and put in kernels."""
