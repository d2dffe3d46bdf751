"""One module a command. Each holds a function, or a Typer group, of its own name."""
