"""Questions about files, as requests; and their answers, as tables."""
