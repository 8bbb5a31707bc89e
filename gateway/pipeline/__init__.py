"""One request from its principal to its record, without HTTP, and the running state that requests share."""
