"""The YAML file's keys as types. The JSON Schema is generated from them."""
