"""Files, batches and replays: work for idle hours, kept as rows in the log."""
