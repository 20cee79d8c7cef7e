"""Where requests are answered: on a pool, or on a server."""
