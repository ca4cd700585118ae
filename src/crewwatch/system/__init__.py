"""Calls into the operating system that any package may need."""
