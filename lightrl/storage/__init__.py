"""The stored format: a run folder's files, what they hold, and how earlier formats are read."""

from lightrl.storage.layout import FORMAT_VERSION

__all__ = ["FORMAT_VERSION"]
