"""Finding, reading and writing picture files."""
