"""Documents as requests for their pages, and the pages' answers as one file for each document."""
