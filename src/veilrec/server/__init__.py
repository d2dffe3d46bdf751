"""The ServerApp, its round loop and the services beside it."""
