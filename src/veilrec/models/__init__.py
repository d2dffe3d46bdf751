"""Recommenders and their trainers."""
