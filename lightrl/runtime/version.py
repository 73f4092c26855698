"""The version of lightrl."""

__version__ = "0.2.0"
