"""Reading tables as people save them: the file formats, finding the header, and parsing the cells."""
