"""An OpenAI-compatible LLM gateway that records every request in SQLite or PostgreSQL."""

__version__ = "0.3.0"
