"""The store: all SQL, and its migrations."""
