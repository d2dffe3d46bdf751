"""The server of a deployment: its jobs, and rounds that survive crashes."""
