"""A model as a static page, which plays in the reader's browser with no server behind it."""
