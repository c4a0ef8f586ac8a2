"""The implementation of each command that runs or validates whole steps."""
