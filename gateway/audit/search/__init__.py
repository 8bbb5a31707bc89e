"""Search for text. docs/guides/search.md explains it; finding.py is the place to start."""
