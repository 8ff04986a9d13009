"""Sample order, shares, per-sample seeds and loaders."""
