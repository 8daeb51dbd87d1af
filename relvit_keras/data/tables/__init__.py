"""The user's table: reading it, checking it and splitting it."""
