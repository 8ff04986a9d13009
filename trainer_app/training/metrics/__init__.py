"""Values that the module logs: collecting them, reducing them over ranks, and writing them."""
