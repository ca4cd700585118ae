"""rummy: runs in SQLite databases."""
