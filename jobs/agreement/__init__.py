"""Less detail, with a guarantee that the answers agree with those at full detail."""
