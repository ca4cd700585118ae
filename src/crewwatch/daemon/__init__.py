"""The daemon: its loop, file watching, recording and delivery."""
