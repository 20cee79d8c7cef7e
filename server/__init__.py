"""The HTTP door: OpenAI's routes, batches as jobs, stats."""
