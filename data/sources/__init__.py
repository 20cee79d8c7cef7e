"""Whatever gives rows. `find.py` has the registry."""
