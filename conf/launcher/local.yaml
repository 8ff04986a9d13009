defaults: [auto]
kind: local  # Run every node on this machine, whatever started the command.
