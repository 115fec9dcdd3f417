"""The checked steps that a schedule is made of, and the text form of a schedule."""
