"""One file per command, which wires the other packages."""
