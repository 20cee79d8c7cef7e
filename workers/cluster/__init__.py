"""Nodes, and the workers and services that run on them."""
