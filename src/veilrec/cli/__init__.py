"""The veilrec command."""
