"""Recommenders that see everyone's data, or nobody else's, to set a private model beside. None is stored."""
