"""Measuring speed against quality."""
