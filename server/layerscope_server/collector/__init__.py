"""Accepts runtimes and appends what they send. Everything slow happens in another process.

`running` runs a `service` as a program. Its `acceptor` makes a `connection` for each peer of the `listeners`, and
the connection appends to one of the `sinks`. The relay uses the same acceptor and connection, as another `destination`.
"""
