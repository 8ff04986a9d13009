"""The typed schema of the config, and the checks that refuse a bad one with a message."""
