"""Refusals of bad input. The command line prints one as a line, and any other error as a bug."""

__all__ = ["BadType", "BadValue", "MissingLibrary", "Refusal"]


class Refusal(Exception):
    """Input that cannot be used. The message names the cause, and the remedy if there is one."""


class BadValue(Refusal, ValueError):
    """A setting, prompt or file that is wrong, ambiguous or past a limit."""


class BadType(Refusal, TypeError):
    """An argument of the wrong type."""


class MissingLibrary(Refusal, ImportError):
    """A feature needs a library that is absent or too old."""
