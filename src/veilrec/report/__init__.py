"""Results as text, pages and plots: a module for each kind of result, over `page` and `plotting`."""
