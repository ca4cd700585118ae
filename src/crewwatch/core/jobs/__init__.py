"""Jobs: which one a run belongs to, their state, what the host is told of their runs, and when they are judged."""
