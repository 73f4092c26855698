"""The version of lightrl."""

__version__ = "0.3.0"
