"""The HTTP side: routes, authentication, and the life of the process."""
