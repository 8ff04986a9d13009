"""The code that several recipes use."""
