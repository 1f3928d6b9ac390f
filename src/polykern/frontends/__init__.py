"""One adapter for each array library. Each is imported when its arrays first appear."""
