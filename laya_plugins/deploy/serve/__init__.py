"""Starting a real serving platform on this machine, and stopping all of it again."""
