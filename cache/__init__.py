"""Keys, the stored form of a tensor, and the tiers that hold them."""
