"""The inner form (OpenAI's format) and the protocol logic around it. Nothing here does I/O."""
