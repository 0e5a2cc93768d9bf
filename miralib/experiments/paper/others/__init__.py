"""The experiments of the four other papers, under the same rules as those of MIRA."""
