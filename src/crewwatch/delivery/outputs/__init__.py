"""Where alerts go. Each output is one `Sink`, with a queue of its own."""
