"""HTML pages and plots, made from result files."""
