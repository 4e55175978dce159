"""Conversion of the user's data to the arrays that are fitted."""
