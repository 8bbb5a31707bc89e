"""Keys and teams: who is asking, and what they may do."""
