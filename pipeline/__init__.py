"""From OpenAI requests to tasks, and from outcomes to OpenAI responses."""
