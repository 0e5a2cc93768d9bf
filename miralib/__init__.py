"""The MIRA book: a four-player video world model of car soccer, at laptop scale."""
