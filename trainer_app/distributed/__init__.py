"""torch's process group, the device of a rank, and the small agreements between ranks."""
