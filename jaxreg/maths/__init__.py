"""Links, losses and their derivatives, written to read like the derivations."""
