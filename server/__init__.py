"""The HTTP door: OpenAI's routes, batches as Ray jobs, stats."""
