"""From raw records to a profile on disk, normally in a process of its own."""
