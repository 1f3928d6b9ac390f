"""Stages: one pass of a formula over broadcast operands, with results stored or reduced."""
