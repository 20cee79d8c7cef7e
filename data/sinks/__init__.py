"""Whatever writes answers. `table_file.py` has the registry of tables."""
