"""Launchers over the compiled extension."""
