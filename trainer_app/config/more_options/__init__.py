"""Options of config groups that Hydra looks for last, so that they hide no file of a user's."""
