"""Summaries for people to read: a data set's statistics, and the HTML report about runs."""
