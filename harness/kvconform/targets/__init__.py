"""Starting, driving and observing real servers."""
