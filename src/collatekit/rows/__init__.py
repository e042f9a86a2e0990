"""Rows as people store them: ragged values, tables and Arrow, read into columns and checked."""
