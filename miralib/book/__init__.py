"""What the chapters share. Each one starts with `begin`.

The other modules draw and report for the chapters, and change with them.
"""

from miralib.book.chapter import Chapter, begin

__all__ = ["Chapter", "begin"]
