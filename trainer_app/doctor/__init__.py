"""command=doctor: checks the machines and the network between them, with no model. The agent never imports torch."""
