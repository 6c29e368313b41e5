"""The on-disk cache: entries, locks, lookup, export and format migration."""
