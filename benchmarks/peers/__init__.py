"""One file for each trainer that is measured. Each runs in a process of its own."""
