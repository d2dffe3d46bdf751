"""Agents that trade ratings against the risk of what they show (Singh et al. 2020)."""
