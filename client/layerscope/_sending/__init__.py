"""The sender's thread, and all between the queue and the socket. Only `address` and `settings` load at import."""
