"""Replaces the user's data loaders with ones that give each sample to exactly one rank.

Each is built when it is first asked for, which is after the data module's `setup`.
"""
