"""The tiers that hold embeddings and KV: memory, Redis and a folder. `schema` defines their keys and entries."""
