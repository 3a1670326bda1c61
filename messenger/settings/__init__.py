"""Settings: the models, and reading them from a YAML file."""
