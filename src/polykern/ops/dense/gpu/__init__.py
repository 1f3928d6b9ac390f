"""Thin dense layers on tensor cores, with fragments loaded straight from global memory."""
