from .autotune import Choice

__all__ = ["Choice"]
