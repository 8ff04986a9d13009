"""Starting and supervising ranks. Runs a callable and knows no model."""
