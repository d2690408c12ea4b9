"""Triton kernels and their launchers. Imported only when the back end is first used."""
