"""Results as text, pages and plots: a module for each kind of result, over `text`, `page` and `plotting`."""
