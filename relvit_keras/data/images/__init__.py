"""From a file to pixels, and random views of them."""
