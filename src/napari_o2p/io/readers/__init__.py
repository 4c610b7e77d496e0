"""One module for each file format. Each defines a `READER`, which `io.formats` registers."""
