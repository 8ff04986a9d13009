"""What a checkpoint holds, and how it is written, read and restored."""
