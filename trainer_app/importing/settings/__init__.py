"""Maps the parts of a source to our keys."""
