"""A reward behind an HTTP server."""
