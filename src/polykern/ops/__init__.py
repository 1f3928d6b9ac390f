"""The built-in operators, one folder each."""
