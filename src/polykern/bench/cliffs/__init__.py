"""Seeded random calls of every operator, for `polykern bench cliffs`."""
