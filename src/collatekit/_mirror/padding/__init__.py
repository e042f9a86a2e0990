"""The routes of `pad`, with the dtypes that upstream gives."""
