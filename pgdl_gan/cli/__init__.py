"""The command line. Only these modules print to standard output."""
