"""Measures how well the suite guards a plug-in, by putting slips into its source."""
