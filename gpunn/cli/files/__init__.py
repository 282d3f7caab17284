"""Reading users' files as typed frames. Start at `table.read_file`, which calls the other steps."""
