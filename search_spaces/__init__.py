"""The built-in search spaces. They install as `densenas.search_spaces`."""
