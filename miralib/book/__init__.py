"""What the chapters share. Each one starts with `begin`."""

from miralib.book.chapter import Chapter, begin

__all__ = ["Chapter", "begin"]
