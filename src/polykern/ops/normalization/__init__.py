"""Batch, layer, RMS and group norm, each with an activation and a residual."""
