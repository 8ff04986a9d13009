"""command=doctor: checks the machines and the network between them, with no model.

Start with `script.examine`. The agent never imports torch, because that import may hang or fail
on the very node that is being checked. Only child processes and ranks do.
"""
