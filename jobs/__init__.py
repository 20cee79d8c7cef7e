"""What the command line and Python both call. A job takes rows from sources, through `run`, to a sink."""
