"""The polyhedral model of a tree: its dependences, and the legality of a schedule.

Every module here imports islpy, which is slow, so other packages import them inside the functions that need them.
"""
