"""Tables, charts and images generated from result files."""
