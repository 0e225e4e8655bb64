"""Switches us on inside programs that know nothing of us."""
