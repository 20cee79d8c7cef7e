"""From bytes to pixels: pictures, pages and video."""
