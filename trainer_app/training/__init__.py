"""All that touches Lightning's Trainer."""
