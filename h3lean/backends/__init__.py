"""One object for each way to run a block: its operations, its attention, its costs and its self-tests."""
