"""How the providers of OpenAI's format differ from it, and what the gateway does about that."""
