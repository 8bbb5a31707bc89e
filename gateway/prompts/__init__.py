"""For backends that take raw text: conversations as turns, chat templates, and stop sequences."""
