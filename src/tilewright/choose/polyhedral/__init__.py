"""The chooser for loop nests, which starts from the affine schedules that isl finds.

Every module here imports islpy, which is slow, so other packages import them inside the functions that need them.
"""
