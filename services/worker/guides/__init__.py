"""Guides steer draws from the host: grammars, thinking budgets, bans and operators' processors.

Unlike a rule, a guide must see each token before the next is drawn. So a step's trunk is launched
at once, from the token on the device, and its head when the step before has ended and the masks
are ready. The host computes them while the trunk runs.
"""
