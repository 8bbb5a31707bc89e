"""The MCP gateway: it stands before remote servers, and relays both eras of the protocol. Start at `relay.py`."""
