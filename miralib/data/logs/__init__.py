"""Key logs, as recorders write them. docs/own-data.md has the forms that one may take.

Each column and value is understood, left out at the user's word, or named in a refusal:

    tables      a file -> rows of named cells
    columns     what each column is for
    cells       a cell -> a time, an on or off, or a list of keys
    changes     a row -> the keys that it presses and releases
    timeline    the rows -> which keys are down when
"""

from miralib.data.logs.options import LogOptions
from miralib.data.logs.timeline import Log, read_log

__all__ = ["Log", "LogOptions", "read_log"]
