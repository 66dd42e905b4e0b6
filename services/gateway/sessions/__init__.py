"""Conversations in the store. A request joins one through `Draft.turn`."""
