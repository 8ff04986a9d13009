"""What the config and the launcher decide: batch arithmetic and topology. Plain data, no torch."""
