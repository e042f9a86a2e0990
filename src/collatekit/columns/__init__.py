"""Reading rows into columns, checking them and padding them. Every form that rows are stored in is mended here."""
