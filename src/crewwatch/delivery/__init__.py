"""Getting alerts to people and programs: the outbox, retries, reminders and the outputs."""
