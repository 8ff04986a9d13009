"""How the agents of a job find each other, and stay in step through one server."""
