"""Jobs: which one a run belongs to, what the host is told of its runs, and when it is judged."""
