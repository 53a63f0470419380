"""Reading rows, describing them with a schema, and dealing them out to workers."""
