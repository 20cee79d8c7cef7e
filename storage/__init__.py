"""From a URL to bytes: addresses, files, the web, buckets and archives."""
