"""What is expected of jobs, and how they did: timers, products, the overview and the daily summary."""
