"""The default model: popularity, public attributes and learned tastes, under weights that users vote on."""
