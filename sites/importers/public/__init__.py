"""The public data sets, each in its native layout."""
