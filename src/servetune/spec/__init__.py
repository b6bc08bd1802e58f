"""The spec: the TOML file, or run form, that describes a session."""
