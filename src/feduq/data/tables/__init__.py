"""Tables as people save them: finding the header, reading the cells, and encoding the columns."""
