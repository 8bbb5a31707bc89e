"""The real command, used as an operator and a client would."""
