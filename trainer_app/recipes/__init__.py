"""The models and data sets that ship: ordinary Lightning code, for use as it is or to copy."""
