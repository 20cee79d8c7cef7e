"""Settings, errors, and the environment that keeps our libraries quiet."""
