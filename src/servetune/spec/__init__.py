"""The spec: the TOML file, or run form, that describes a session.

`spec.model` has the tables, and `spec.files` reads them. Other packages import their own table's module alone.
"""
