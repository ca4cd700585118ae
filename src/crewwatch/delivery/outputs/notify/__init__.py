"""Phone and chat notifications, through Apprise."""
