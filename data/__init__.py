"""Rows and questions, the sources that give rows, and the sinks that write answers."""
