"""A model of the table, measured by the instruments of `miralib.table`."""
