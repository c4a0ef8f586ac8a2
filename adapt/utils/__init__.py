"""File I/O, progress bars, the process environment and visualization."""
