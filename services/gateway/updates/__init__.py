"""Live updates. An operator's call only changes a record in the store, which all gateways follow.

So an update outlives any process, and a restarted worker is just one more that differs from it.
"""
