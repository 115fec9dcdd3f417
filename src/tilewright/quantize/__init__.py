"""Calibration, int8, fixed point and error analysis."""
