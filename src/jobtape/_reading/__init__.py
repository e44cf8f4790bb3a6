"""Reading output: lines, several streams in order, following and searching."""
