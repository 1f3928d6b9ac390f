"""Plain descriptions that every other package shares: dtypes, views, targets and errors."""
