"""A run's live state: all that a resume must put back beyond what Lightning restores by itself."""
