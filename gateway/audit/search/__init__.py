"""Search for text, the same on either store. docs/guides/search.md explains it; finding.py is the place to start."""
