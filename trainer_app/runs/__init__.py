"""The run folder: its name, its lock, its files and their formats."""
