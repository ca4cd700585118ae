"""Where facts come from. Each agent framework is one package behind the protocols in `base`."""
