"""The typed schema, and the checks with their messages."""
