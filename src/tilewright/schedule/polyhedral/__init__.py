"""The polyhedral model of a tree: dependences, the legality of a schedule, and automatic scheduling.

Every module here imports islpy, which is slow, so other packages import them inside the functions that need them.
"""
