"""From the DocTags that a model writes about a page to Markdown and docling's JSON."""
