"""The typed intermediate representation: structured, in single-assignment form."""
