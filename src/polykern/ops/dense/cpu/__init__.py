"""Dense layers on a CPU."""
