"""Keys, the stored form of an entry, and the description of an encoder: all that a reader of the cache must share.

The vLLM connector's wheel holds this folder too, through a link. So it imports nothing else of the product.
"""
