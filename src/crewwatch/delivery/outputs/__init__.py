"""Where alerts go. Each output is an `Output`, with a queue of its own."""
