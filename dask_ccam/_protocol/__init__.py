"""All that crosses a process boundary: marks, messages, races and the snapshot."""
