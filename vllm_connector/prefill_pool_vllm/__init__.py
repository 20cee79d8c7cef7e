"""Lets an unmodified vLLM load pictures' embeddings from the pool's Redis. docs/vllm.md explains how."""
