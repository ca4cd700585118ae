"""The system daemon's answers to ordinary users.

`listener` takes a user's connection in the daemon, and passes it to that user's `answering` process. `viewer` alone
decides what the user may see and change. `client` is the commands' end, and `requests` what passes between them.
"""
