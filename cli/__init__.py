"""The `prefill-pool` command."""
