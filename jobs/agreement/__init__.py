"""Cheaper looks, with a guarantee that their answers agree with those of asking about each row."""
