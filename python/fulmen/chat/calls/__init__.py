"""How each family of models writes a tool call. One description serves to write, to read and to constrain it."""
