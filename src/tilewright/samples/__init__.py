"""Reads the arrays that users give as inputs or for calibration."""
