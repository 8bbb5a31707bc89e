"""The web pages under /ui. They are imported on first use."""
